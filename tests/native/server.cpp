#include "server.h"

#include <iostream>
#include <sstream>

using namespace opgraft;

namespace {

template <typename T>
T next(std::istream& words) {
  T value{};
  EXPECT(words >> value);
  return value;
}

Attributes read_attributes(std::istream& words) {
  Attributes attributes;
  for (int left = next<int>(words); left > 0; --left) {
    const auto name = next<std::string>(words);
    const bool integral = next<char>(words) == 'i';
    Reals values(next<size_t>(words));
    for (double& value : values) value = std::strtod(next<std::string>(words).c_str(), nullptr);
    attributes[name] = integral ? Attribute(Integers(values.begin(), values.end())) : values;
  }
  return attributes;
}

std::vector<Buffer> read_inputs(std::istream& words) {
  std::vector<Buffer> inputs;
  for (int left = next<int>(words); left > 0; --left) {
    const auto type = static_cast<DataType>(next<int>(words));
    const auto offset = next<size_t>(words);
    Shape shape(next<size_t>(words));
    for (int64_t& extent : shape) extent = next<int64_t>(words);
    const Buffer& input = inputs.emplace_back(TensorInfo{type, shape}, offset);
    EXPECT(std::cin.read(input.data, static_cast<std::streamsize>(input.bytes)));
  }
  return inputs;
}

}  // namespace

void send(const Buffer& output) {
  std::cout.write(output.data, static_cast<std::streamsize>(output.bytes));
}

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    // Braces are evaluated in order.
    answer({next<std::string>(words), next<std::string>(words), next<std::string>(words),
            read_attributes(words), read_inputs(words), next<size_t>(words)});
    std::cout << '\n' << std::flush;
  }
}
