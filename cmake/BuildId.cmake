# A script: writes the C++ file OUTPUT, which defines a hash of the files in OBJECTS.
set(hashes)
foreach(object IN LISTS OBJECTS)
  file(SHA256 "${object}" hash)
  string(APPEND hashes "${hash}")
endforeach()
string(SHA256 id "${hashes}")
string(SUBSTRING "${id}" 0 16 id)
file(WRITE "${OUTPUT}" "namespace thor_trt { extern const char kBuildId[] = \"${id}\"; }\n")
