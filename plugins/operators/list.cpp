#include "operators/list.h"

#include "core/error.h"

namespace opgraft {

#define OPGRAFT_OPERATOR(name) Description describe_##name();
#include "operators/list.inc"
#undef OPGRAFT_OPERATOR

const std::vector<Description>& operators() {
  // Never destroyed: a runtime may still use them while the process exits.
  static const auto* const all = new std::vector<Description>{
#define OPGRAFT_OPERATOR(name) describe_##name(),
#include "operators/list.inc"
  };
  return *all;
}

const Description& find_operator(const std::string& op_type) {
  for (const Description& description : operators()) {
    if (op_type == description.op_type) return description;
  }
  refuse("there is no operator '", op_type, "'");
}

}  // namespace opgraft
