// The parser's and the builder's calls. Job lines: "seed N", "field ...", "profile MIN OPT MAX",
// and "save_after N" to store the fields when only N profiles are built. NVIDIA fixes only part of
// the calls' order, so the seed shuffles and repeats the rest.
#include <chrono>
#include <iostream>
#include <sstream>

#include "bindings.h"
#include "expressions.h"

namespace host {
namespace {

using Ranges = std::vector<DynamicPluginTensorDesc>;
constexpr size_t kMin = 0, kOpt = 1, kMax = 2, kPointsPerProfile = 3;

// The outputs for each of `points`, from a single symbolic call.
std::vector<Tensors> infer_outputs(IPluginV3OneBuild& build, const std::vector<Tensors>& points) {
  const Tensors& first = points.at(0);
  ExpressionBuilder builder(points.size());
  std::vector<DataType> input_types;
  std::vector<DimsExprs> input_dims(first.size());
  for (size_t i = 0; i < first.size(); ++i) {
    input_types.push_back(first[i].type);
    input_dims[i].nbDims = first[i].dims.nbDims;
    for (int axis = 0; axis < first[i].dims.nbDims; ++axis) {
      std::vector<int64_t> values;
      for (const Tensors& point : points) values.push_back(point[i].dims.d[axis]);
      input_dims[i].d[axis] = builder.variable(values);
    }
  }
  const int32_t count = build.getNbOutputs();
  std::vector<DataType> types(count);
  std::vector<DimsExprs> dims(count);
  expect(build.getOutputDataTypes(types.data(), count, input_types.data(), first.size()) == 0,
         "getOutputDataTypes");
  expect(build.getOutputShapes(input_dims.data(), first.size(), nullptr, 0, dims.data(), count,
                               builder) == 0,
         "getOutputShapes");

  std::vector<Tensors> outputs(points.size(), Tensors(count));
  for (size_t point = 0; point < points.size(); ++point) {
    for (int32_t i = 0; i < count; ++i) {
      PluginTensorDesc& output = outputs[point][i];
      output = {{dims[i].nbDims, {}}, types[i], TensorFormat::kLINEAR, 1};
      for (int axis = 0; axis < dims[i].nbDims; ++axis) {
        output.dims.d[axis] = Expression::values(*dims[i].d[axis])[point];
      }
    }
  }
  return outputs;
}

Ranges ranges_of(const Tensors* profile) {
  Ranges ranges;
  for (size_t i = 0; i < profile[kOpt].size(); ++i) {
    DynamicPluginTensorDesc range{profile[kOpt][i], profile[kMin][i].dims, profile[kMax][i].dims,
                                  profile[kOpt][i].dims};
    for (int axis = 0; axis < range.min.nbDims; ++axis) {
      if (range.min.d[axis] != range.max.d[axis]) range.desc.dims.d[axis] = -1;
    }
    ranges.push_back(range);
  }
  return ranges;
}

// Exactly one combination may pass. The array ends at `position`, since later entries are invalid.
void negotiate_formats(IPluginV3OneBuild& build, const Ranges& inputs, const Ranges& outputs) {
  Ranges all = inputs;
  all.insert(all.end(), outputs.begin(), outputs.end());
  for (size_t position = 0; position < all.size(); ++position) {
    Ranges known(all.begin(), all.begin() + position + 1);
    for (DataType type : {DataType::kFLOAT, DataType::kHALF, DataType::kBF16, DataType::kINT8,
                          DataType::kINT32, DataType::kUINT8, DataType::kBOOL, DataType::kFP8}) {
      for (TensorFormat format : {TensorFormat::kLINEAR, TensorFormat::kCHW4}) {
        known.back().desc.type = type;
        known.back().desc.format = format;
        expect(build.supportsFormatCombination(position, known.data(), inputs.size(),
                                               outputs.size()) ==
                   (type == all[position].desc.type && format == TensorFormat::kLINEAR),
               "supportsFormatCombination");
      }
    }
  }
}

int32_t fastest_tactic(const Session& session, IPluginV3& plugin,
                       const std::vector<int32_t>& tactics, const Bindings& bindings) {
  std::vector<std::pair<std::chrono::nanoseconds, int32_t>> times;
  for (const int32_t tactic : tactics) {
    const PluginPointer timed =
        session.adopt(runtime_of(plugin).attachToContext(nullptr), "attach");
    expect(tactic > 0 && runtime_of(*timed).setTactic(tactic) == 0, "setTactic");
    bindings.enqueue(runtime_of(*timed), false);
    const auto start = std::chrono::steady_clock::now();
    bindings.enqueue(runtime_of(*timed), false);
    times.emplace_back(std::chrono::steady_clock::now() - start, tactic);
  }
  return std::min_element(times.begin(), times.end())->second;
}

void build_profile(const Session& session, IPluginV3& plugin, const Tensors* input_points,
                   const Tensors* output_points, std::mt19937& random) {
  IPluginV3OneBuild& build = build_of(plugin);
  const Ranges in = ranges_of(input_points), out = ranges_of(output_points);
  negotiate_formats(build, in, out);
  expect(build.configurePlugin(in.data(), in.size(), out.data(), out.size()) == 0,
         "configurePlugin");

  size_t workspace_bytes = 0;
  std::vector<int32_t> tactics;
  std::vector<std::function<void()>> steps = {
      [&] {
        workspace_bytes = build.getWorkspaceSize(in.data(), in.size(), out.data(), out.size());
      },
      [&] {
        expect(build.getNbTactics() > 0, "getNbTactics");
        tactics.resize(build.getNbTactics());
        expect(build.getValidTactics(tactics.data(), tactics.size()) == 0, "getValidTactics");
      },
      [&] { expect(build.getMetadataString() != nullptr, "getMetadataString"); },
      [&] { copy_fields(runtime_of(plugin).getFieldsToSerialize()); }};
  for (int repeat = 1 + random() % 2; repeat > 0; --repeat) {
    std::shuffle(steps.begin(), steps.end(), random);
    for (const auto& step : steps) step();
  }

  const Bindings optimum(input_points[kOpt], output_points[kOpt], workspace_bytes);
  const int32_t chosen = fastest_tactic(session, plugin, tactics, optimum);
  std::cout << "choice " << chosen << ' ' << workspace_bytes << "\noffered";
  for (const int32_t tactic : tactics) std::cout << ' ' << tactic;
  std::cout << '\n';
}

}  // namespace

void build(const Session& session, std::istream& job) {
  unsigned seed = 0;
  size_t save_after = SIZE_MAX;
  std::vector<Field> attributes;
  std::vector<Tensors> inputs;
  for (std::string word; job >> word;) {
    if (word == "seed") job >> seed;
    if (word == "save_after") job >> save_after;
    if (word == "field") attributes.push_back(read_field(job));
    for (size_t i = 0; word == "profile" && i < kPointsPerProfile; ++i) {
      inputs.push_back(read_tensors(job));
    }
  }
  std::mt19937 random(seed);

  // The network keeps a clone, and the parser deletes its own plugin.
  PluginPointer kept =
      session.adopt(session.create(attributes, TensorRTPhase::kBUILD)->clone(), "clone");
  const std::vector<Tensors> outputs = infer_outputs(build_of(*kept), inputs);
  for (const Tensors& point : outputs) {
    write_tensors(std::cout << "outputs ", point);
    std::cout << '\n';
  }
  const char* cache_id = build_of(*kept).getTimingCacheID();
  expect(cache_id != nullptr, "getTimingCacheID");
  std::cout << "cache_id " << cache_id << '\n';

  const auto save = [&] { return copy_fields(runtime_of(*kept).getFieldsToSerialize()); };
  std::vector<Field> saved;
  for (size_t first = 0; first < inputs.size(); first += kPointsPerProfile) {
    if (first / kPointsPerProfile == save_after) saved = save();
    PluginPointer worker = session.adopt(kept->clone(), "clone");
    build_profile(session, *worker, &inputs[first], &outputs[first], random);
    if (seed % 2) kept = std::move(worker);  // Or else the one that is saved was never configured.
  }
  for (const Field& field : saved.empty() ? save() : saved) {
    expect(field.length > 0, "storing an empty field");
    write_field(std::cout << "field ", field);
    std::cout << '\n';
  }
}

}  // namespace host
