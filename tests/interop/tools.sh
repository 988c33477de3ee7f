# shellcheck shell=bash
# Installs Microsoft's SDKs and RabbitMQ, and builds programs against the SDKs.
# Sourced by tests/interop/run, bench/run and .ci/run. Everything goes into $tools, which
# SERVICEBUS_TOOLS can name; an install is repeated only when its manifest changes.

interop=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
tools=${SERVICEBUS_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/servicebus-processor}
mkdir -p "$tools/bin"
tools=$(cd "$tools" && pwd)

# needs PROGRAM...
needs() {
  local program
  for program; do
    command -v "$program" >/dev/null || {
      echo "$0 needs $program on the PATH" >&2
      exit 1
    }
  done
}

# once FOLDER MANIFEST COMMAND...: fills $tools/FOLDER by running COMMAND in it.
once() {
  local folder=$tools/$1 manifest=$2
  shift 2
  cmp -s "$manifest" "$folder/.installed" && return
  echo "Installing into $folder" >&2
  rm -rf "$folder"
  mkdir -p "$folder"
  (cd "$folder" && "$@")
  cp "$manifest" "$folder/.installed"
}

# launcher NAME COMMAND...: writes $tools/bin/NAME, which adds its own arguments to COMMAND.
launcher() {
  local file=$tools/bin/$1
  shift
  printf '#!/usr/bin/env bash\nexec %s"$@"\n' "$(printf '%q ' "$@")" >"$file"
  chmod +x "$file"
}

new_virtualenv() {
  needs python3
  python3 -m venv . && bin/pip install --quiet --disable-pip-version-check --requirement "$1"
}

new_node_modules() {
  needs npm
  cp "$interop"/javascript/package{,-lock}.json . && npm ci --no-audit --no-fund
}

new_jars() {
  needs mvn
  mvn --batch-mode --quiet --file "$interop/java/pom.xml" -DoutputDirectory="$PWD/jars" \
    org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
}

install_javascript() {
  once javascript "$interop/javascript/package-lock.json" new_node_modules
}

install_rabbitmq() {
  [ -x "$tools/rabbitmq/lib/rabbitmq/sbin/rabbitmq-server" ] && return
  needs micromamba
  micromamba create --quiet --yes --prefix "$tools/rabbitmq" --channel conda-forge rabbitmq-server=4.2
}

# build_LANGUAGE NAME SOURCE: makes the program $tools/bin/NAME from one source file.
build_python() {
  once python "$interop/python/requirements.txt" new_virtualenv "$interop/python/requirements.txt"
  launcher "$1" "$tools/python/bin/python" "$2"
}

build_javascript() {
  install_javascript
  cp "$2" "$tools/javascript/$1.ts"
  (cd "$tools/javascript" &&
    node_modules/.bin/tsc --strict --skipLibCheck --target es2022 --module nodenext "$1.ts")
  launcher "$1" node "$tools/javascript/$1.js"
}

build_java() {
  needs javac
  once java "$interop/java/pom.xml" new_jars
  javac -Xlint:all,-classfile,-path -Werror -cp "$tools/java/jars/*" -d "$tools/java/$1" "$2"
  launcher "$1" java -Dorg.slf4j.simpleLogger.defaultLogLevel=warn \
    -cp "$tools/java/jars/*:$tools/java/$1" "$(basename "$2" .java)"
}

build_go() {
  needs go
  go build -C "$interop/go" -buildvcs=false -o "$tools/bin/$1" "$2"
}
