# A script: writes the C++ file OUTPUT, which defines a hash of the files in OBJECTS, and a label
# that thor_trt/library.py reads without loading the library.
set(hashes)
foreach(object IN LISTS OBJECTS)
  file(SHA256 "${object}" hash)
  string(APPEND hashes "${hash}")
endforeach()
string(SHA256 id "${hashes}")
string(SUBSTRING "${id}" 0 16 id)
list(JOIN ARCHS "," archs)
file(WRITE "${OUTPUT}" "namespace thor_trt {
extern const char kBuildId[] = \"${id}\";
[[gnu::used]] static const char kLabel[] =
    \"thor-trt label 1: version=${VERSION} archs=${archs} build=${id}\";
}
")
