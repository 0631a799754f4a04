// Named options as they arrive from an ONNX node, TensorRT's plugin fields or Python.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace opgraft {

inline constexpr char kDomain[] = "opgraft";
inline constexpr char kOperatorVersion[] = "1";

using Integers = std::vector<int64_t>;
using Reals = std::vector<double>;
using Attribute = std::variant<Integers, Reals, std::string>;
using Attributes = std::map<std::string, Attribute>;

// Runtimes cannot list a node's attributes, so adapters look for these beside an operator's own:
// the version, and the names that similar operators use, which would be ignored silently.
inline constexpr const char* kWatchedAttributes[] = {
    "plugin_version", "preset", "alpha", "sampling_ratio", "spatial_scale", "output_height"};

struct OptionRule {
  // ONNX holds kFloat64 in a tensor, and TensorRT, which has no float64, not at all.
  enum Kind { kInteger, kFloat32, kFloat64 };
  enum Allowed { kAny, kNumber, kFinite };

  static OptionRule integer(const char* name, int32_t low, int32_t high, int32_t fallback);
  static OptionRule flag(const char* name) { return integer(name, 0, 1, 0); }
  static OptionRule real(const char* name, Allowed allowed, double fallback);

  // `fewest` is at least 1.
  OptionRule list(size_t fewest, size_t most, Reals fallback) const;
  OptionRule in_float64() const;
  // `hint` follows the complaint that it is missing.
  OptionRule required(const char* hint) const;

  const char* name;
  Kind kind;
  Reals fallback;
  int64_t low = 0;
  int64_t high = 0;
  Allowed allowed = kAny;
  size_t fewest = 1;
  size_t most = 1;
  const char* missing_hint = nullptr;
};

// Refuses a wrong type, length or range.
Integers read_integers(const OptionRule& rule, const Attribute& attribute);

// Every option of an operator, checked, with the defaults filled in.
class Options {
 public:
  // Also refuses unknown names, and a node written for another version of the operator.
  Options(const std::vector<OptionRule>& rules, const Attributes& given);

  const Attributes& all() const { return values_; }
  const Integers& integers(const char* name) const { return std::get<Integers>(values_.at(name)); }
  const Reals& reals(const char* name) const { return std::get<Reals>(values_.at(name)); }
  int32_t integer(const char* name) const { return static_cast<int32_t>(integers(name).front()); }
  double real(const char* name) const { return reals(name).front(); }

 private:
  Attributes values_;
};

}  // namespace opgraft
