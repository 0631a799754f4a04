#pragma once

#include <string>
#include <vector>

#include "core/operator.h"

namespace opgraft {

// They live as long as the process.
const std::vector<Description>& operators();

const Description& find_operator(const std::string& op_type);

}  // namespace opgraft
