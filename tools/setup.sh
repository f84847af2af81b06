# shellcheck shell=bash
# What run.sh, test.sh and .ci/run share. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PATH=$PATH:/usr/local/cuda/bin:/usr/lib/wsl/lib  # WSL2 has nvidia-smi there
toolkit_folders=(/usr/local/cuda-* /opt/cuda)
# shellcheck disable=SC2034  # the Containerfile uses it
every_card='80;90a-real;120'  # sm_86 and sm_89 run the code of sm_80
tested_cards='80;90a-real'    # .ci/aarch64 compiles for the generation of sm_120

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

library_packages=(libboost-dev libcli11-dev libcurl4-openssl-dev libedit-dev libfmt-dev libpcre2-dev libspdlog-dev
  libssl-dev libutf8proc-dev libxxhash-dev nlohmann-json3-dev prometheus-cpp-dev zlib1g-dev
  libgif-dev libjpeg-dev libpng-dev libwebp-dev)

install_build_packages() {
  install_packages ca-certificates cmake g++ ninja-build pkg-config libjs-highlight.js libjs-marked libgloo-dev \
    "${library_packages[@]}"
}

# configure FOLDER [CMAKE_FLAG...] shows CMake's output only if it fails.
configure() {
  local output
  output=$(CMAKE_GENERATOR=Ninja cmake -S "$root" -B "$root/$1" "${@:2}" 2>&1) || { echo "$output"; return 1; }
}

# Prints the compute capabilities, such as 86, of the machine's cards that are new enough.
list_cards() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    sed -nE 's/^([89]|[1-9][0-9])\.([0-9])\s*$/\1\2/p' | sort -un || true
}

# Prints every nvcc, the preferred first: those that the user names, those on PATH, and then the newest.
list_compilers() {
  [[ -z ${CUDACXX-} ]] || command -v "$CUDACXX" || echo "$CUDACXX"
  [[ -z ${CUDA_HOME-} ]] || echo "$CUDA_HOME/bin/nvcc"
  type -aP nvcc || true
  local folder
  for folder in "${toolkit_folders[@]}"; do
    [[ ! -x $folder/bin/nvcc ]] || echo "$folder/bin/nvcc"
  done | sort -rV
}

# choose_compiler DRIVER prints the first nvcc that will do with a driver for CUDA DRIVER, which may be empty.
choose_compiler() {
  local nvcc release
  while IFS= read -r nvcc; do
    release=$("$nvcc" --version 2>/dev/null </dev/null | sed -nE 's/.*release ([0-9]+\.[0-9]+).*/\1/p') || true
    if [[ -z $release ]]; then
      echo "Not using $nvcc, which does not run." >&2
    elif ((${release%.*} * 100 + ${release#*.} < 1208)); then
      echo "Not using $nvcc: it is CUDA $release, and 12.8 is the least." >&2
    elif [[ -n $1 ]] && ((${release%.*} > $1)); then
      echo "Not using $nvcc: it is CUDA $release, and the driver is for CUDA $1. Update the driver to use it." >&2
    else
      echo "$nvcc"
      return
    fi
  done < <(list_compilers | awk '!seen[$0]++')
}

# architecture NVCC CARD prints what that compiler should build for a card. A card runs the code of the first of its own
# generation, and its driver compiles the PTX of any earlier one.
architecture() {
  local known code
  known=$("$1" --list-gpu-code)
  for code in "$2" $(($2 / 10 * 10)); do
    grep -qx "sm_$code" <<<"$known" || continue
    if ((code == 90)); then echo 90a-real; else echo "$code-real"; fi
    return
  done
  if (($2 > 120)); then echo 120-virtual; else echo 80-virtual; fi
}

# Prints CMake's flags for CUDA, one a line: kernels for the cards in this machine, or with none, for $without_a_card.
cuda_flags() {
  local cards driver="" nvcc card architectures
  cards=$(list_cards)
  if [[ -z $cards && -z ${without_a_card-} ]]; then
    echo "Building for the CPU only, since nvidia-smi finds no card of compute capability 8.0 or later." >&2
    echo -DOUTRIDER_CUDA=OFF
    return
  fi
  [[ -z $cards ]] || driver=$(nvidia-smi | sed -nE 's/.*CUDA[A-Z ]* Version: *([0-9]+)\..*/\1/p') || true
  nvcc=$(choose_compiler "$driver")
  if [[ -z $nvcc ]]; then
    echo "Building for the CPU only, since there is no nvcc of CUDA 12.8 or later${driver:+ that suits the driver}." >&2
    echo -DOUTRIDER_CUDA=OFF
    return
  fi
  architectures=$(for card in $cards; do architecture "$nvcc" "$card"; done | uniq | paste -sd';')
  printf '%s\n' -DOUTRIDER_CUDA=ON "-DCMAKE_CUDA_COMPILER=$nvcc"
  echo "-DOUTRIDER_CUDA_ARCHITECTURES=${architectures:-$without_a_card}"
}

# build [CMAKE_FLAG...] brings build/ up to date.
build() {
  local flags before
  mapfile -t flags <<<"$(cuda_flags)"
  # Given another compiler, CMake would empty its cache and forget the other flags.
  before=$(sed -nE 's/^CMAKE_CUDA_COMPILER:[A-Z]+=//p' "$root/build/CMakeCache.txt" 2>/dev/null) || true
  [[ -z $before || -z ${flags[1]-} || ${flags[1]#*=} == "$before" ]] || flags+=(--fresh)
  configure build "${flags[@]}" -DOUTRIDER_QUICK_KERNELS=OFF "$@"
  cmake --build "$root/build" --parallel "$(nproc)"
}

# build_tests ARGUMENTS installs what the tests need and builds them, from the root. ctest gives each the ARGUMENTS.
build_tests() {
  install_build_packages
  install_packages dpkg-dev file iproute2 libgmock-dev libgtest-dev librapidcheck-dev python3-venv
  if ! cmp --silent tests/requirements.txt .venv/requirements.txt; then
    python3 -m venv .venv
    .venv/bin/pip install --quiet --disable-pip-version-check --requirement tests/requirements.txt
    cp tests/requirements.txt .venv
  fi
  # Optimising the kernels is half of the build, and without a card no test runs them.
  local quick=OFF
  [[ -n $(list_cards) ]] || quick=ON
  without_a_card=$tested_cards build -DOUTRIDER_TESTS=ON "-DOUTRIDER_TEST_ARGUMENTS=$1" -DOUTRIDER_QUICK_KERNELS=$quick
}
