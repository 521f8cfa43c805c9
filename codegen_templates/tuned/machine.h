// Tells a package whether it runs where its plans were confirmed.
#pragma once

#include <stdio.h>
#include <string.h>

#include "runtime/routines.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

extern "C" char** environ;

namespace safe::tuned {

inline uint64_t digest_of(const void* bytes, size_t count, uint64_t digest = 0xcbf29ce484222325) {
  for (size_t at = 0; at < count; ++at)
    digest = (digest ^ static_cast<const uint8_t*>(bytes)[at]) * 0x100000001b3;
  return digest;
}

// Calls `visit` with each word of a text, whose words each end in a space.
template <class Visit>
void each_word(const char* text, Visit visit) {
  for (const char* end; (end = strchr(text, ' ')); text = end + 1) {
    char word[64] = {};
    visit(strncat(word, text, lesser<size_t>(end - text, sizeof word - 1)));
  }
}

// Of the CPU and its caches, of the libraries that give libtorch these routines, and of the
// variables whose names start with these prefixes. It is 0 if the CPU cannot be told.
inline int64_t machine_digest(const char* routines, const char* prefixes) {
#ifdef __x86_64__
  uint64_t digest = 0;
  for (const unsigned leaf : {0u, 1u, 7u, 4u, 0x8000001du}) {
    const bool is_cache = leaf == 4 || leaf > 7;
    for (unsigned part = 0; part < (is_cache ? 4 : 1); ++part) {
      unsigned words[4] = {};
      __get_cpuid_count(leaf, part, words, words + 1, words + 2, words + 3);
      // These words count or name cores, which differ between two machines of one kind.
      if (leaf == 1 || is_cache) words[leaf == 1] = 0;
      digest = digest_of(words, sizeof words, digest);
    }
  }
  each_word(routines, [&](const char* name) {
    Dl_info info{};
    char start[4096] = {};  // a library's first page has the linker's hash of the build
    void* const routine = borrow_if_there(name);
    if (FILE* const file = routine && dladdr(routine, &info) ? fopen(info.dli_fname, "rb") : nullptr) {
      fread(start, 1, sizeof start, file);
      fclose(file);
    }
    digest = digest_of(start, sizeof start, digest);
  });
  each_word(prefixes, [&](const char* prefix) {
    for (char** entry = environ; *entry; ++entry) {
      if (!strncmp(*entry, prefix, strlen(prefix))) digest += digest_of(*entry, strlen(*entry));
    }
  });
  return digest >> 2 | 1;
#else
  return 0;
#endif
}

}  // namespace safe::tuned
