# shellcheck shell=bash
# Installs Microsoft's SDKs, RabbitMQ and ActiveMQ Artemis, and builds programs against the SDKs.
# Sourced by tests/interop/run, bench/run and the scripts in .ci. Everything goes into $tools, which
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

# from_maven ARTIFACT FOLDER
from_maven() {
  needs mvn
  mvn --batch-mode --quiet -Dartifact="$1" -DoutputDirectory="$2" \
    org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy
}

new_dotnet() {
  needs micromamba npm
  # shellcheck source=tests/interop/dotnet/packages.sh
  source "$interop/dotnet/packages.sh"
  micromamba create --quiet --yes --prefix "$PWD/sdk" --channel conda-forge "$dotnet_package"
  local archive files=("${assemblies[@]/%/.dll}")
  archive=$(npm pack --silent "$assemblies_package")
  mkdir assemblies
  tar -xf "$archive" -C assemblies --strip-components 2 "${files[@]/#/package/dist/}"
  rm "$archive"
}

# Installs .NET, and sets $dotnet to the command that runs an assembly.
install_dotnet() {
  once dotnet "$interop/dotnet/packages.sh" new_dotnet
  dotnet_root=$tools/dotnet/sdk/lib/dotnet
  dotnet=(env DOTNET_ROOT="$dotnet_root" DOTNET_CLI_TELEMETRY_OPTOUT=1 DOTNET_EnableDiagnostics=0
    DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 "$dotnet_root/dotnet")
}

install_javascript() {
  once javascript "$interop/javascript/package-lock.json" new_node_modules
}

install_rabbitmq() {
  [ -x "$tools/rabbitmq/lib/rabbitmq/sbin/rabbitmq-server" ] && return
  needs micromamba
  micromamba create --quiet --yes --prefix "$tools/rabbitmq" --channel conda-forge rabbitmq-server=4.2
}

# Installs Artemis, and sets $artemis to its folder.
install_artemis() {
  local version=2.40.0
  artemis=$tools/artemis/apache-artemis-$version
  [ -d "$artemis" ] && return
  from_maven "org.apache.activemq:apache-artemis:$version:tar.gz:bin" "$artemis.partial"
  tar -xf "$artemis.partial"/*.tar.gz -C "$artemis.partial"
  mv "$artemis.partial/apache-artemis-$version" "$artemis"
  rm -r "$artemis.partial"
}

# build_LANGUAGE NAME MAIN_SOURCE [SOURCE]...: makes the program $tools/bin/NAME.
build_python() {
  once python "$interop/python/requirements.txt" new_virtualenv "$interop/python/requirements.txt"
  launcher "$1" "$tools/python/bin/python" "$2"
}

build_javascript() {
  install_javascript
  local folder=$tools/javascript/$1 main
  main=$(basename "$2" .ts)
  mkdir -p "$folder"
  cp "${@:2}" "$folder"
  (cd "$folder" &&
    ../node_modules/.bin/tsc --strict --skipLibCheck --target es2022 --module nodenext "$main.ts")
  launcher "$1" node "$folder/$main.js"
}

build_java() {
  needs javac
  once java "$interop/java/pom.xml" new_jars
  javac -Xlint:all,-classfile,-path -Werror -cp "$tools/java/jars/*" -d "$tools/java/$1" "${@:2}"
  launcher "$1" java -Dorg.slf4j.simpleLogger.defaultLogLevel=warn \
    -cp "$tools/java/jars/*:$tools/java/$1" "$(basename "$2" .java)"
}

build_go() {
  needs go
  go build -C "$interop/go" -buildvcs=false -o "$tools/bin/$1" "${@:2}"
}

build_dotnet() {
  install_dotnet
  local folder=$tools/dotnet/$1
  mkdir -p "$folder"
  cp "$tools"/dotnet/assemblies/*.dll "$folder"
  local references=("$dotnet_root"/packs/Microsoft.NETCore.App.Ref/*/ref/*/*.dll
    "$tools"/dotnet/assemblies/*.dll)
  local analyzers=("$dotnet_root"/sdk/*/Sdks/Microsoft.NET.Sdk/analyzers/Microsoft.CodeAnalysis{,.CSharp}.NetAnalyzers.dll)
  # 1701 says that the assemblies were built for an older runtime.
  "${dotnet[@]}" "$dotnet_root"/sdk/*/Roslyn/bincore/csc.dll -nologo -optimize -nullable:enable \
    -warn:9999 -warnaserror -nowarn:1701 "${analyzers[@]/#/-analyzer:}" \
    "${references[@]/#/-reference:}" -out:"$folder/$1.dll" "${@:2}"
  cp "$interop/dotnet/runtimeconfig.json" "$folder/$1.runtimeconfig.json"
  launcher "$1" "${dotnet[@]}" "$folder/$1.dll"
}
