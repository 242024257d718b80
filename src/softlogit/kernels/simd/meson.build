instruction_sets = {'baseline': ['-DVECTOR_BYTES=16']}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': ['-DVECTOR_BYTES=32', '-mavx2', '-mfma'],
    'avx512': ['-DVECTOR_BYTES=64', '-mfma', '-mavx512f', '-mavx512dq', '-mavx512bw', '-mavx512vl'],
  }
endif

# The code is explicitly vectorized, so auto-vectorization only makes it larger and slower.
primitives = []
foreach name, flags : instruction_sets
  primitives += static_library(
    name, 'primitives.cpp',
    cpp_args: flags + ['-DTABLE=softlogit_' + name, '-DINTEGER_TABLE=softlogit_integer_' + name,
                       '-ffp-contract=fast', '-fno-exceptions', '-fno-strict-aliasing',
                       '-fno-tree-vectorize', '-Wno-psabi'],
    gnu_symbol_visibility: 'hidden',
  )
endforeach
