#!/usr/bin/env bash
# Runs the papers' full recipes on the datasets that you name. Repeat the command to resume.
#
#   launch/papers.sh OUTPUT [pacs=DIR] [office_home=DIR] [raf_db=DIR] [market=DIR] [msmt17=DIR] \
#       [ms_celeb=FILE] [--config.KEY=VALUE ...]
#
# ms_celeb is the ResNet-18 that RAF-DB starts from. Overrides apply to every run.
set -euo pipefail
run="$(dirname "$0")/run.sh"
usage() { sed -n '2,7s/^# \?//p' "$0" >&2; exit 2; }

[[ $# -ge 2 && $1 != *=* ]] || usage
output=$1 datasets=() overrides=() ms_celeb_flags=()
for argument in "${@:2}"; do
  case $argument in
    --config.*=*) overrides+=("$argument"); continue ;;
    ms_celeb=*) ms_celeb_flags=("--config.model.pretrained=${argument#*=}") ;;
    pacs=* | office_home=* | raf_db=* | market=* | msmt17=*) datasets+=("$argument") ;;
    *) usage ;;
  esac
  [ -e "${argument#*=}" ] || { echo "Error: ${argument#*=} does not exist." >&2; exit 1; }
done
[ ${#datasets[@]} -gt 0 ] || usage

# sweep DIRECTORY CONFIG [FLAGS]: a failure does not abort the remaining sweeps.
status=0
sweep() {
  "$run" sweep --workdir="$output/$1" --config="$2" --config.data.path="$data" "${@:3}" \
    "${overrides[@]}" || { code=$?; [ $code -lt 128 ] || exit $code; status=1; }
}

for dataset in "${datasets[@]}"; do
  name=${dataset%%=*} data=${dataset#*=}
  case $name in
    pacs | office_home)
      sweep "$name" "$name"
      sweep "${name}_resnet50" "$name" --config.model.backbone=resnet50 ;;
    raf_db)
      sweep raf_db raf_db "${ms_celeb_flags[@]}"
      sweep raf_db_rejection raf_db_rejection "${ms_celeb_flags[@]}" ;;
    market | msmt17)
      sweep "$name" market
      [ -d "$output/$name/ual/multiquery" ] ||
        "$run" multiquery --workdir="$output/$name/ual" || status=1 ;;
  esac
done
exit $status
