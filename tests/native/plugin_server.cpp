// Answers by taking a plugin through its whole life.
#include "plugin_host.h"
#include "server.h"

void answer(Request request) {
  for (Buffer& input : request.inputs) {
    input.info.channels_last = request.variant == "channels-last" && input.info.shape.size() == 4;
  }
  const auto outputs =
      live_whole_life(request.op_type.c_str(), request.attributes, std::move(request.inputs));
  for (const Buffer& output : outputs) send(output);
}
