# usage: cmake -DPTX=FILE -DOUT=FILE -P embed.cmake
# Writes C++ that holds the PTX, and defines each kernel's symbol as a string with its own name.
file(READ "${PTX}" text)
file(WRITE "${OUT}" "#include \"tests/emulation/ptx/grid.h\"\n")
string(REGEX MATCHALL "\\.entry [A-Za-z0-9_]+" entries "${text}")
foreach(entry IN LISTS entries)
  string(REPLACE ".entry " "" symbol "${entry}")
  file(APPEND "${OUT}" "extern \"C\" [[gnu::visibility(\"default\")]] const char ${symbol}[] = \"${symbol}\";\n")
endforeach()
file(APPEND "${OUT}" "[[maybe_unused]] static const bool kAdded = kvtrie::emulation::AddPtx(R\"ptx(${text})ptx\");\n")
