#!/usr/bin/env bash
# Succeeds if Java 17 or later is installed. Installs it if that needs no password, and otherwise prints the command.
set -euo pipefail

has_java() {
  local major
  major=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -nE 's/.* version "([0-9]+).*/\1/p') || return 1
  [ "${major:-0}" -ge 17 ]
}

has_java && exit 0

if [ -n "${JAVA_HOME:-}" ]; then
  echo "JAVA_HOME ($JAVA_HOME) does not hold Java 17 or later. Point it at one, or run: unset JAVA_HOME" >&2
  exit 1
fi

sudo=sudo
[ "$(id -u)" = 0 ] && sudo=
if command -v apt-get >/dev/null; then
  # Debian 13 has no Java 17, and Ubuntu 22.04's default is 11.
  install="$sudo apt-get update && ($sudo apt-get install -y openjdk-17-jre-headless || $sudo apt-get install -y default-jre-headless)"
elif command -v dnf >/dev/null; then
  install="$sudo dnf install -y java-21-openjdk-headless"
elif command -v pacman >/dev/null; then
  install="$sudo pacman -S --noconfirm jre17-openjdk-headless"
elif command -v brew >/dev/null; then
  install="brew install --cask temurin@17"
else
  echo "Spark needs Java 17 or later. Install it, for example with: conda install -c conda-forge openjdk=17" >&2
  exit 1
fi

if [ -z "$sudo" ] || sudo -n true 2>/dev/null; then
  echo "Installing Java ..."
  bash -c "$install" && has_java && exit 0
fi
echo "Spark needs Java 17 or later. Run:${install/#/ }" >&2
exit 1
