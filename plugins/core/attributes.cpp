#include "core/attributes.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace opgraft {
namespace {

std::string describe(const Attribute& attribute) {
  if (const auto* integers = std::get_if<Integers>(&attribute)) {
    return std::to_string(integers->size()) + " integer(s)";
  }
  if (const auto* reals = std::get_if<Reals>(&attribute)) {
    return std::to_string(reals->size()) + " float(s)";
  }
  return "text or another type";
}

void check_names(const Attributes& attributes, const std::vector<OptionRule>& rules) {
  const auto version = attributes.find("plugin_version");
  if (version != attributes.end() && version->second != Attribute(kOperatorVersion)) {
    refuse("plugin_version must be the string \"", kOperatorVersion,
           "\"; if a newer opgraft wrote this model, upgrade opgraft");
  }
  for (const auto& entry : attributes) {
    const std::string& name = entry.first;
    const auto is_named = [&](const OptionRule& rule) { return name == rule.name; };
    if (name == "plugin_version" || name == "plugin_namespace" ||
        name == "tensorrt_plugin_shape_input_indices" ||
        std::any_of(rules.begin(), rules.end(), is_named)) {
      continue;
    }
    std::string known;
    for (const OptionRule& rule : rules) known += (known.empty() ? "" : ", ") + to_text(rule.name);
    refuse("unknown attribute '", name, "'; the attributes are ", known);
  }
}

void check_length(const OptionRule& rule, size_t length, const Attribute& attribute) {
  if (length >= rule.fewest && length <= rule.most) return;
  const std::string kind = rule.kind == OptionRule::kInteger ? "integer" : "float";
  const std::string fewest = rule.fewest < rule.most ? to_text(rule.fewest) + " to " : "";
  refuse(rule.name, " must be ",
         rule.most == 1 ? "one " + kind : fewest + to_text(rule.most) + " " + kind + "s", ", got ",
         describe(attribute));
}

Reals read_reals(const OptionRule& rule, const Attribute& attribute) {
  Reals values;
  if (const auto* reals = std::get_if<Reals>(&attribute)) values = *reals;
  if (const auto* integers = std::get_if<Integers>(&attribute)) {
    values.assign(integers->begin(), integers->end());
  }
  check_length(rule, values.size(), attribute);
  for (const double value : values) {
    if (rule.allowed == OptionRule::kFinite && !std::isfinite(static_cast<float>(value))) {
      refuse(rule.name, " must be finite in float32, got ", static_cast<float>(value));
    }
    if (rule.allowed == OptionRule::kNumber && std::isnan(value)) {
      refuse(rule.name, " must be a number, got NaN");
    }
  }
  return values;
}

}  // namespace

OptionRule OptionRule::integer(const char* name, int32_t low, int32_t high, int32_t fallback) {
  return {name, kInteger, {static_cast<double>(fallback)}, low, high};
}

OptionRule OptionRule::real(const char* name, Allowed allowed, double fallback) {
  return {name, kFloat32, {fallback}, 0, 0, allowed};
}

OptionRule OptionRule::list(size_t least, size_t longest, Reals values) const {
  return {name, kind, std::move(values), low, high, allowed, least, longest, missing_hint};
}

OptionRule OptionRule::in_float64() const {
  return {name, kFloat64, fallback, low, high, allowed, fewest, most, missing_hint};
}

OptionRule OptionRule::required(const char* hint) const {
  return {name, kind, fallback, low, high, allowed, fewest, most, hint};
}

Integers read_integers(const OptionRule& rule, const Attribute& attribute) {
  const auto* values = std::get_if<Integers>(&attribute);
  check_length(rule, values ? values->size() : 0, attribute);
  for (const int64_t value : *values) {
    if (value < rule.low || value > rule.high) {
      refuse(rule.name, " must be from ", rule.low, " to ", rule.high, ", got ", value);
    }
  }
  return *values;
}

Options::Options(const std::vector<OptionRule>& rules, const Attributes& given) {
  check_names(given, rules);
  for (const OptionRule& rule : rules) {
    const auto found = given.find(rule.name);
    const bool missing = found == given.end();
    if (missing && rule.missing_hint) refuse(rule.name, " is required; ", rule.missing_hint);
    if (rule.kind != OptionRule::kInteger) {
      values_[rule.name] = missing ? rule.fallback : read_reals(rule, found->second);
    } else if (missing) {
      values_[rule.name] = Integers(rule.fallback.begin(), rule.fallback.end());
    } else {
      values_[rule.name] = read_integers(rule, found->second);
    }
  }
}

}  // namespace opgraft
