#!/bin/sh
# Prints about a megabyte of plain prose from the `fortunes` package, or with --folder, its place.
set -eu
export LC_ALL=C

FILES='art computers cookie education fortunes humorists law literature people platitudes science
  wisdom work'

# The package may be unpacked under any prefix whose bin/ is on PATH.
find_folder() (
  IFS=:
  for bin in $PATH /usr/bin; do
    for folder in "$bin/../share/games/fortunes" "$bin/../share/games/fortune" "$bin/../share/fortune"; do
      if [ -f "$folder/wisdom" ]; then echo "$folder" && return; fi
    done
  done
  echo "neap: the fortunes package is not installed" >&2
  return 1
)

if [ "${1-}" = --folder ]; then find_folder; exit; fi
folder=$(find_folder)

# A line of "%" parts two fortunes, and a backspace strikes over the character before it.
for file in $FILES; do
  if [ -f "$folder/$file" ]; then cat "$folder/$file"; fi
done | sed -e 's/^%$//' -e ':strike' -e 's/[^\x08]\x08//' -e 't strike' -e 's/^[ \t]*//' |
  tr '\t' ' ' | tr -cd '\n -~' | tr -s ' ' | cat -s
