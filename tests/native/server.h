// Serves tensors sent to standard input, so that the Python tests can hold code built with
// sanitizers, or for another processor, to the reference. tests/support/native.py is the client.
//
// A request is a line of text and then each input's bytes. The reply is each output's bytes.
//   operator backend in_place  N (name i|f count values...)*N  N (type offset rank dims...)*N
//   offset
#pragma once

#include <string>
#include <vector>

#include "buffer.h"
#include "core/attributes.h"

struct Request {
  std::string op_type;
  std::string backend;
  bool in_place;
  opgraft::Attributes attributes;
  std::vector<Buffer> inputs;
  size_t output_offset;  // in elements, to misalign the outputs
};

// Each server defines this.
void answer(const Request& request);

void send(const Buffer& output);
