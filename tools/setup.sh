# shellcheck shell=bash
# What run.sh, test.sh and .ci/run share. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PATH=$PATH:/usr/local/cuda/bin
every_card='80;90a-real;120'  # sm_86 and sm_89 run the code of sm_80

# install_packages NAME... installs those of the Debian or Ubuntu packages that are missing.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt here, so install the equivalents of these yourself: $*"
    return
  fi
  local package missing=() as_root=()
  for package; do
    dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || { echo "That needs root, and there is no sudo."; return 1; }
    as_root=(sudo)
  fi
  # One unreachable third-party source must not stop the installation.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

install_build_packages() {
  install_packages ca-certificates cmake g++ ninja-build pkg-config \
    libjs-highlight.js libjs-marked \
    libboost-dev libcli11-dev libcurl4-openssl-dev libedit-dev libfmt-dev libpcre2-dev libspdlog-dev libssl-dev \
    libutf8proc-dev libxxhash-dev nlohmann-json3-dev prometheus-cpp-dev zlib1g-dev \
    libgif-dev libgloo-dev libjpeg-dev libpng-dev libwebp-dev
}

# configure FOLDER [CMAKE_FLAG...] shows CMake's output only if it fails.
configure() {
  local output
  output=$(CMAKE_GENERATOR=Ninja cmake -S "$root" -B "$root/$1" "${@:2}" 2>&1) || { echo "$output"; return 1; }
}

# Prints CMake's flags for CUDA, one a line: kernels for the cards in this machine, or with none, for all.
cuda_flags() {
  if ! nvcc --list-gpu-code 2>/dev/null | grep -x sm_120 >/dev/null; then
    echo "Building for the CPU only, since there is no nvcc of CUDA 12.8 or later." >&2
    echo -DOUTRIDER_CUDA=OFF
    return
  fi
  local cards
  cards=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    sed -nE 's/^9\.0$/90a-real/p; s/^([89]|[1-9][0-9])\.([0-9])$/\1\2-real/p' | sort -u | paste -sd';') || true
  printf '%s\n' -DOUTRIDER_CUDA=ON "-DCMAKE_CUDA_COMPILER=$(command -v nvcc)"
  echo "-DOUTRIDER_CUDA_ARCHITECTURES=${cards:-$every_card}"
}

# build [CMAKE_FLAG...] brings build/ up to date.
build() {
  local flags
  mapfile -t flags <<<"$(cuda_flags)"
  configure build "${flags[@]}" "$@"
  cmake --build "$root/build" --parallel "$(nproc)"
}

# build_tests ARGUMENTS installs what the tests need and builds them, from the root. ctest gives each the ARGUMENTS.
build_tests() {
  install_build_packages
  install_packages dpkg-dev file libgmock-dev libgtest-dev librapidcheck-dev python3-venv
  if ! cmp --silent tests/requirements.txt .venv/requirements.txt; then
    python3 -m venv .venv
    .venv/bin/pip install --quiet --disable-pip-version-check --requirement tests/requirements.txt
    cp tests/requirements.txt .venv
  fi
  build -DOUTRIDER_TESTS=ON "-DOUTRIDER_TEST_ARGUMENTS=$1"
}
