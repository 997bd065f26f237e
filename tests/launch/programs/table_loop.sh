#!/bin/bash
# Usage: TABLE COMMAND... The usual launch script for two Ascend devices, each with a folder and a copy of the table.
table=$1
shift
work=$(mktemp -d -p .)
export RANK_SIZE=2
for i in 0 1; do
    export RANK_ID=$i DEVICE_ID=$i RANK_TABLE_FILE=$PWD/$work/device$i/table.json
    mkdir "$work/device$i" && cp "$table" "$RANK_TABLE_FILE"
    (cd "$work/device$i" && "$@") &
done
wait
