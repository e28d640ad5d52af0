// The runtime's calls, in a process that never saw the build. Job lines: the plan's "field ..." and
// "choice TACTIC WORKSPACE", then "call PROFILE INPUTS OUTPUTS FOLDER". A folder holds inputN, and
// gets outputN from a plain enqueue and replayN from a CUDA graph; "-" runs on junk.
// After "ask_workspace", each call asks for the workspace's size again.
// "together INPUTS OUTPUTS FOLDER FOLDER" runs two contexts at once, on the first profile.
#include <fstream>
#include <future>
#include <iomanip>
#include <iostream>

#include "bindings.h"

namespace host {
namespace {

void load_inputs(const Bindings& bindings, const std::string& prefix) {
  for (size_t i = 0; i < bindings.inputs.size(); ++i) {
    std::vector<char> bytes(bytes_of(bindings.inputs[i]));
    std::ifstream file(prefix + std::to_string(i), std::ios::binary);
    expect(bool(file.read(bytes.data(), bytes.size())), "reading an input");
    upload(bindings.input_data[i], bytes);
  }
}

void store_outputs(const Bindings& bindings, const std::string& prefix) {
  for (size_t i = 0; i < bindings.outputs.size(); ++i) {
    const std::vector<char> bytes =
        download(bindings.output_data[i], bytes_of(bindings.outputs[i]));
    std::ofstream file(prefix + std::to_string(i), std::ios::binary);
    expect(bool(file.write(bytes.data(), bytes.size())), "writing an output");
  }
}

// Only the context's clone outlives this, so it cannot lean on the plugin that it came from.
PluginPointer make_context(const Session& session, const std::vector<Field>& fields,
                           int32_t tactic) {
  const PluginPointer loaded = session.create(fields, TensorRTPhase::kRUNTIME);
  expect(runtime_of(*loaded).setTactic(tactic) == 0, "setTactic");
  return session.adopt(runtime_of(*loaded).attachToContext(nullptr), "attachToContext");
}

// NvInferRuntime.h says that getWorkspaceSize is called "possibly during execution".
size_t ask_workspace(IPluginV3& context, const Tensors& inputs, const Tensors& outputs) {
  std::vector<DynamicPluginTensorDesc> ranges;
  for (const Tensors* side : {&inputs, &outputs}) {
    for (const PluginTensorDesc& x : *side) ranges.push_back({x, x.dims, x.dims, x.dims});
  }
  return build_of(context).getWorkspaceSize(ranges.data(), inputs.size(), &ranges[inputs.size()],
                                            outputs.size());
}

void call(const Session& session, const std::vector<Field>& fields,
          const std::vector<Choice>& choices, bool asks, std::istream& job) {
  size_t profile = 0;
  job >> profile;
  const Choice choice = choices.at(profile);
  const Tensors inputs = read_tensors(job), outputs = read_tensors(job);
  std::string folder;
  job >> std::quoted(folder);

  const int64_t before_context = allocation_count();
  const PluginPointer context = make_context(session, fields, choice.tactic);
  const int64_t context_allocations = allocation_count() - before_context;
  IPluginV3OneRuntime& runtime = runtime_of(*context);
  std::cout << "saved_again " << (copy_fields(runtime.getFieldsToSerialize()) == fields) << '\n';

  if (asks) std::cout << "workspace " << ask_workspace(*context, inputs, outputs) << '\n';

  for (const bool as_graph : {false, true}) {
    const Bindings bindings(inputs, outputs, choice.workspace_bytes);
    if (folder != "-") load_inputs(bindings, folder + "/input");
    const int64_t before_launches = session.launch_count();
    bindings.enqueue(runtime, as_graph);
    if (folder != "-") store_outputs(bindings, folder + (as_graph ? "/replay" : "/output"));
    if (as_graph) break;

    const int64_t before_announcements = allocation_count();
    for (int i = 0; i < 1000; ++i) {
      if (bindings.announce(runtime) != 0) throw std::runtime_error("onShapeChange failed");
    }
    const int64_t announcement_allocations = allocation_count() - before_announcements;
    std::cout << "allocations " << context_allocations << ' ' << announcement_allocations << '\n'
              << "launches " << session.launch_count() - before_launches << '\n';
  }
}

std::vector<std::vector<char>> results_of(const Bindings& bindings, IPluginV3& context) {
  bindings.enqueue(runtime_of(context), /*as_graph=*/false);
  std::vector<std::vector<char>> results;
  for (size_t i = 0; i < bindings.outputs.size(); ++i) {
    results.push_back(download(bindings.output_data[i], bytes_of(bindings.outputs[i])));
  }
  return results;
}

// Each thread makes contexts of the one loaded plugin, runs them on its own data and drops them.
void call_together(const Session& session, const std::vector<Field>& fields, Choice choice,
                   std::istream& job) {
  constexpr int kContexts = 5, kEnqueues = 10;
  const Tensors inputs = read_tensors(job), outputs = read_tensors(job);
  const PluginPointer loaded = session.create(fields, TensorRTPhase::kRUNTIME);
  const auto attach = [&] {
    PluginPointer context =
        session.adopt(runtime_of(*loaded).attachToContext(nullptr), "attachToContext");
    expect(runtime_of(*context).setTactic(choice.tactic) == 0, "setTactic");
    return context;
  };
  const Bindings bindings[] = {{inputs, outputs, choice.workspace_bytes},
                               {inputs, outputs, choice.workspace_bytes}};
  std::vector<std::vector<char>> alone[2];
  for (int i = 0; i < 2; ++i) {
    std::string folder;
    job >> std::quoted(folder);
    load_inputs(bindings[i], folder + "/input");
    alone[i] = results_of(bindings[i], *attach());
  }
  const auto count_disturbed = [&](int i) {
    int count = 0;
    for (int made = 0; made < kContexts; ++made) {
      const PluginPointer context = attach();
      for (int n = 0; n < kEnqueues; ++n) count += results_of(bindings[i], *context) != alone[i];
    }
    return count;
  };
  std::future<int> other = std::async(std::launch::async, count_disturbed, 1);
  const int own = count_disturbed(0);
  std::cout << "disturbed " << own + other.get() << "\ndistinct " << (alone[0] != alone[1]) << '\n';
}

}  // namespace

void run(const Session& session, std::istream& job) {
  std::vector<Field> fields;
  std::vector<Choice> choices;
  bool asks = false;
  for (std::string word; job >> word;) {
    if (word == "field") fields.push_back(read_field(job));
    if (word == "ask_workspace") asks = true;
    if (word == "call") call(session, fields, choices, asks, job);
    if (word == "together") call_together(session, fields, choices.at(0), job);
    if (word == "choice") {
      Choice& choice = choices.emplace_back();
      job >> choice.tactic >> choice.workspace_bytes;
    }
  }
}

}  // namespace host
