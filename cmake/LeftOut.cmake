# A script: writes the C++ file OUTPUT, which defines the launchers of the files that this build
# leaves out. Those are the symbols that OBJECTS lack and that are named for a GPU in FAMILIES, such
# as "sm90". Their tactics refuse every other GPU, so they are only linked, and throw if called.
function(symbols result option)
  execute_process(COMMAND "${NM}" --portability --extern-only ${option} ${OBJECTS}
    OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  list(JOIN FAMILIES "|" family)
  string(REGEX MATCHALL "_ZN8thor_trt[A-Za-z0-9_]*(${family})[A-Za-z0-9_]*" found "${listing}")
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

symbols(launchers --undefined-only)
symbols(defined --defined-only)
list(REMOVE_DUPLICATES launchers)
list(REMOVE_ITEM launchers "" ${defined})
foreach(launcher IN LISTS launchers)
  string(APPEND definitions "extern \"C\" void ${launcher}() { refuse(); }\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"core/error.h\"

[[maybe_unused]] static void refuse() {
  throw thor_trt::Error(\"this library leaves out that tactic's GPU; add it to THOR_TRT_ARCHS\");
}

${definitions}")
