// Serves tensors sent to standard input, so that the Python tests can hold code built with
// sanitizers, or for another processor, to the reference. tests/helpers/native.py is the client.
//
// A request is a line of text and then each input's bytes. The reply is each output's bytes.
//   operator backend variant  N (name i|f count values...)*N  N (type offset rank dims...)*N
//   offset
#pragma once

#include <string>
#include <vector>

#include "buffer.h"
#include "core/attributes.h"

struct Request {
  std::string op_type;
  std::string backend;
  // "apart": each output is misaligned in its own way. "in-place": the output is the last input.
  // "first-alone": a second run, without the other outputs, must give the same first one.
  // "channels-last": the inputs that may lie so do. "mixed": every other one of them does.
  std::string variant;
  opgraft::Attributes attributes;
  std::vector<Buffer> inputs;
  size_t output_offset;  // in elements, to misalign the outputs
};

// Each server defines this.
void answer(Request request);

void send(const Buffer& output);
