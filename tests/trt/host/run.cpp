// The runtime's calls, in a process that never saw the build. Job lines: the plan's "field ..." and
// "choice TACTIC WORKSPACE", then "call PROFILE INPUTS OUTPUTS FOLDER". A folder holds inputN, and
// gets outputN from a plain enqueue and replayN from a CUDA graph; "-" runs on junk.
#include <fstream>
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

void call(const Session& session, const std::vector<Field>& fields,
          const std::vector<Choice>& choices, std::istream& job) {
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

}  // namespace

void run(const Session& session, std::istream& job) {
  std::vector<Field> fields;
  std::vector<Choice> choices;
  for (std::string word; job >> word;) {
    if (word == "field") fields.push_back(read_field(job));
    if (word == "call") call(session, fields, choices, job);
    if (word == "choice") {
      Choice& choice = choices.emplace_back();
      job >> choice.tactic >> choice.workspace_bytes;
    }
  }
}

}  // namespace host
