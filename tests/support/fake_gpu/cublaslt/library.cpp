// A stand-in for libcublasLt, which holds its caller to the manual's rules and computes nothing.
// It shares no header with that caller. A broken rule is INVALID_VALUE, with a line on stderr.
//
// FAKE_LT_LOG names a file that gets a line of JSON for each matmul. FAKE_LT_REFUSES is what has no
// algorithm: "fp4", "epilogues", "odd_rows", or "late_epilogues", which only the matmul refuses.
// FAKE_LT_STATUS is the status of such a refusal, if not NOT_SUPPORTED.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#define RULE(condition) \
  if (!(condition)) return std::fprintf(stderr, "cuBLASLt: not %s\n", #condition), kInvalid

namespace {

enum Status { kSuccess = 0, kInvalid = 7, kNotSupported = 15 };
enum Type { kF32 = 0, kBf16 = 14, kE4m3 = 28, kE2m1 = 33 };
enum Operation { kPointerMode = 2, kTransA = 3, kTransB = 4, kEpilogue = 7, kBias = 8 };
enum Scaling { kAScales = 17, kBScales = 18, kAMode = 31, kBMode = 32 };
enum Preference { kMostWorkspace = 1, kReductions = 3, kAlignA = 5, kAlignD = 8 };

// Each is slower than the next. The last needs rows in fours, and the one before is never usable.
constexpr int kAlgorithms = 4;

int live_objects = 0;

struct Counted {
  Counted() { ++live_objects; }
  ~Counted() { --live_objects; }
};

struct Attributes : Counted {
  std::map<int, size_t> sizes;
  std::map<int, uint64_t> values;

  uint64_t operator[](int key) const { return values.count(key) ? values.at(key) : 0; }
  int set(int key, const void* value, size_t bytes) {
    RULE(sizes.count(key) && sizes[key] == bytes);
    std::memcpy(&(values[key] = 0), value, bytes);
    return kSuccess;
  }
};

struct Layout : Counted {
  int type;
  int64_t rows, columns, pitch;

  int64_t bytes(int64_t count) const {
    return count * (type == kBf16 ? 4 : type == kE4m3 ? 2 : 1) / 2;
  }
  int64_t scale_bytes() const { return (columns + 127) / 128 * ((rows + 63) / 64) * 512; }
};

struct Algorithm {
  uint64_t index, alignments[4], workspace, unused[2];
};

struct Result {
  Algorithm algorithm;
  size_t workspace;
  int status;
  float waves;
  int reserved[4];
};

bool refuses(const char* what) {
  const char* setting = std::getenv("FAKE_LT_REFUSES");
  return setting && std::string(setting) == what;
}

int refusal() {
  const char* status = std::getenv("FAKE_LT_STATUS");
  return status ? std::atoi(status) : kNotSupported;
}

bool is_aligned(const void* address, uint64_t bytes) {
  return address && reinterpret_cast<uint64_t>(address) % bytes == 0;
}

int check(const Attributes& op, const Layout& a, const Layout& b, const Layout& c,
          const Layout& d) {
  RULE(op[kTransA] == 1 && op[kTransB] == 0);
  RULE(a.type == b.type && c.type == kBf16 && d.type == kBf16);
  RULE(a.rows == b.rows && d.rows == a.columns && d.columns == b.columns);
  RULE(c.rows == d.rows && c.columns == d.columns);
  for (const Layout* one : {&a, &b, &c, &d}) {
    RULE(one->pitch >= one->rows && one->bytes(one->rows) % 16 == 0 &&
         one->bytes(one->pitch) % 16 == 0);
  }
  const bool fp4 = a.type == kE2m1;
  RULE(op[kAMode] == fp4 && op[kBMode] == fp4);
  RULE(!fp4 || (op[kAScales] && op[kBScales] && (op[kAScales] | op[kBScales]) % 16 == 0));
  RULE(op[kPointerMode] <= 1);
  RULE(op[kEpilogue] == 1 || op[kEpilogue] == 4 || op[kEpilogue] == 32 || op[kEpilogue] == 36);
  RULE(bool(op[kEpilogue] & 4) == bool(op[kBias]));
  const bool refused = (fp4 && refuses("fp4")) || (op[kEpilogue] != 1 && refuses("epilogues")) ||
                       (d.columns % 2 && refuses("odd_rows"));
  return refused ? refusal() : kSuccess;
}

bool suits(uint64_t index, const Layout& d) {
  return index != kAlgorithms - 1 || d.columns % 4 == 0;
}

// Through the C library, whose calls ASan watches.
void read(uint64_t address, int64_t bytes) {
  std::vector<char> copy(bytes);
  if (address) std::memcpy(copy.data(), reinterpret_cast<void*>(address), bytes);
}

void read(const void* data, const Layout& layout) {
  read(reinterpret_cast<uint64_t>(data),
       layout.bytes((layout.columns - 1) * layout.pitch + layout.rows));
}

// The fake GPU's clock counts launches.
void take_time(const void* caller, int launches) {
  Dl_info library;
  dladdr(caller, &library);
  void* add =
      dlsym(dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD), "thor_trt_fake_add_launches");
  reinterpret_cast<void (*)(int)>(add)(launches);
}

}  // namespace

extern "C" {

int fake_lt_live_objects() { return live_objects; }

size_t cublasLtGetVersion() {
  const char* version = std::getenv("FAKE_LT_VERSION");
  return version ? std::atoi(version) : 130000;
}

int cublasLtCreate(void** handle) { return *handle = &live_objects, kSuccess; }

int cublasLtMatmulDescCreate(Attributes** op, int compute_type, int scale_type) {
  RULE(compute_type == 68 && scale_type == kF32);
  *op = new Attributes;
  for (int key : {kPointerMode, kTransA, kTransB, kEpilogue}) (*op)->sizes[key] = 4;
  (*op)->sizes.insert({{kBias, 8}, {kAScales, 8}, {kBScales, 8}, {kAMode, 4}, {kBMode, 4}});
  (*op)->values[kEpilogue] = 1;
  return kSuccess;
}

int cublasLtMatmulPreferenceCreate(Attributes** preference) {
  Attributes& made = *(*preference = new Attributes);
  made.sizes = {{kMostWorkspace, 8}, {kReductions, 4}};
  for (int key = kAlignA; key <= kAlignD; ++key) made.sizes[key] = 4, made.values[key] = 256;
  return kSuccess;
}

int cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t columns,
                               int64_t pitch) {
  RULE(type == kBf16 || type == kE4m3 || type == kE2m1);
  RULE(rows > 0 && columns > 0 && rows <= INT32_MAX && columns <= INT32_MAX);
  Layout& made = *(*layout = new Layout);
  made.type = type, made.rows = rows, made.columns = columns, made.pitch = pitch;
  return kSuccess;
}

int cublasLtMatmulDescSetAttribute(Attributes* op, int key, const void* value, size_t bytes) {
  return op->set(key, value, bytes);
}

int cublasLtMatmulPreferenceSetAttribute(Attributes* all, int key, const void* value,
                                         size_t bytes) {
  return all->set(key, value, bytes);
}

int cublasLtMatmulDescDestroy(Attributes* op) { return delete op, kSuccess; }
int cublasLtMatmulPreferenceDestroy(Attributes* preference) { return delete preference, kSuccess; }
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, kSuccess; }

int cublasLtMatmulAlgoGetHeuristic(void* handle, Attributes* op, Layout* a, Layout* b, Layout* c,
                                   Layout* d, Attributes* preference, int most, Result* results,
                                   int* count) {
  RULE(handle == &live_objects && most > 0);
  *count = 0;
  if (const int status = check(*op, *a, *b, *c, *d)) return status;
  for (uint64_t index = 0; index < kAlgorithms && *count < most; ++index) {
    if (!suits(index, *d)) continue;
    Algorithm algorithm{index, {}, (*preference)[kMostWorkspace], {}};
    for (int i = 0; i < 4; ++i) algorithm.alignments[i] = (*preference)[kAlignA + i];
    results[(*count)++] = {
        algorithm, algorithm.workspace, index == kAlgorithms - 2 ? kNotSupported : kSuccess, 1, {}};
  }
  return kSuccess;
}

int cublasLtMatmulAlgoCheck(void*, Attributes* op, Layout* a, Layout* b, Layout* c, Layout* d,
                            const Algorithm* algorithm, Result* result) {
  if (const int status = check(*op, *a, *b, *c, *d)) return status;
  result->workspace = algorithm->workspace;
  return suits(algorithm->index, *d) ? kSuccess : kNotSupported;
}

int cublasLtMatmul(void* handle, Attributes* operation, const float* alpha, const void* A,
                   Layout* a, const void* B, Layout* b, const float* beta, const void* C, Layout* c,
                   char* D, Layout* d, const Algorithm* algorithm, char* workspace,
                   size_t workspace_bytes, void* stream) {
  const Attributes& op = *operation;
  if (const int status = check(op, *a, *b, *c, *d)) return status;
  if (op[kEpilogue] != 1 && refuses("late_epilogues")) return refusal();
  RULE(handle == &live_objects && suits(algorithm->index, *d) &&
       algorithm->index != kAlgorithms - 2);
  RULE(is_aligned(workspace, 256) && workspace_bytes >= algorithm->workspace);
  const void* matrices[] = {A, B, C, D};
  for (int i = 0; i < 4; ++i) RULE(is_aligned(matrices[i], algorithm->alignments[i]));

  read(A, *a), read(B, *b), read(C, *c);
  read(op[kAScales], a->scale_bytes()), read(op[kBScales], b->scale_bytes());
  read(op[kBias], 2 * d->rows);
  for (size_t end : {size_t{0}, workspace_bytes - 64}) std::memset(workspace + end, 0, 64);
  for (int64_t i = 0; i < d->columns; ++i) std::memset(D + 2 * i * d->pitch, 0x3f, 2 * d->rows);
  take_time(__builtin_return_address(0), kAlgorithms - algorithm->index);

  const char* path = std::getenv("FAKE_LT_LOG");
  if (!path) return kSuccess;
  const auto number = [](const void* address) { return reinterpret_cast<uint64_t>(address); };
  const std::pair<const char*, uint64_t> facts[] = {{"algorithm", algorithm->index},
                                                    {"type", a->type},
                                                    {"outputs", d->rows},
                                                    {"rows", d->columns},
                                                    {"pitch", d->pitch},
                                                    {"weight", number(A)},
                                                    {"block_scales", op[kAScales]},
                                                    {"bias", op[kBias]},
                                                    {"residual", number(C)},
                                                    {"y", number(D)},
                                                    {"epilogue", op[kEpilogue]},
                                                    {"on_device", op[kPointerMode]},
                                                    {"stream", number(stream)}};
  std::ofstream log(path, std::ios::app);
  log << "{\"alpha\": " << *alpha << ", \"beta\": " << *beta;
  for (const auto& [name, value] : facts) log << ", \"" << name << "\": " << value;
  log << "}\n";
  return kSuccess;
}

}  // extern "C"
