project(
  'softlogit', 'c', 'cpp', 'cython',
  meson_version: '>=1.13',
  default_options: ['buildtype=release', 'cpp_std=c++17'],
)

fs = import('fs')
py = import('python').find_installation(pure: false)
package = 'src/softlogit'
subdir(package / 'kernels/simd')

# A cross file names the target's headers, which differ in the size of a long.
numpy_headers = run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true)
numpy_headers = meson.get_external_property('numpy-include-dir', numpy_headers.stdout().strip())

common = {
  'c_args': ['-I' + numpy_headers, '-DNPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION'],
  'cython_args': ['-Xboundscheck=False,wraparound=False,cdivision=True'],
  'include_directories': include_directories(package / 'kernels/simd'),
  'install': true,
}

if get_option('libomp') == ''
  openmp = dependency('openmp', language: 'c', required: get_option('openmp'))
else
  prefix = meson.project_source_root() / get_option('libomp')
  openmp = declare_dependency(
    compile_args: ['-Xclang', '-fopenmp', f'-I@prefix@/include'],
    link_args: host_machine.system() == 'windows' ? [prefix / 'lib/libomp.lib']
      : [f'-L@prefix@/lib', '-lomp', f'-Wl,-rpath,@prefix@/lib'],
  )
endif
# Only this module starts threads and holds the primitives. The others reach both through it.
runtime = {
  'sources': package / 'kernels/simd/detect.c',
  'dependencies': openmp,
  'link_with': primitives,
}

# Every .pyx is a module. After adding one, touch this file so that it is found.
listing = 'import pathlib; print(*sorted(p.as_posix() for p in pathlib.Path().rglob("*.p[xy][dx]")))'
cython_files = run_command(py, '-c', f'import os; os.chdir("@package@"); @listing@', check: true)
cython_files = cython_files.stdout().split()
foreach path : cython_files
  if path.endswith('.pyx')
    name = fs.stem(path)
    py.extension_module(
      name, package / path,
      subdir: 'softlogit' / fs.parent(path),
      kwargs: common + (name == 'parallel' ? runtime : {}),
    )
  endif
endforeach

install_subdir(
  package,
  install_dir: py.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: ['kernels/simd'],
  exclude_files: cython_files,
)
