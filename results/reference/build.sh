#!/bin/bash
# build.sh RUNS [SWEEP...]: writes the reference tables and figures from the folders RUNS/<sweep>.
set -euo pipefail
runs=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")"

draw() { harness plot "$sweep.csv" -o "$sweep-$1.png" "${@:2}"; }

for sweep in ${@:-methods expert_cache snapkv kv_leaderboard prompt_cache cachegen banditspec reasoning}; do
    harness parse "$runs/$sweep" -o "$sweep.csv"
    if grep -q '^claims:' "../../sweeps/$sweep.yaml"; then
        # A claim that does not hold gives the exit code 1, and is a result like any other.
        harness claims "$sweep.csv" --sweep "$sweep" -o "$sweep-claims.csv" || [ $? = 1 ]
    fi
    case $sweep in
    methods)
        python -c 'import harness, harness.report as report
report.frontier(harness.load("methods.csv")).savefig("methods-frontier.png", dpi=150)'
        draw points --y ttft_speedup,tpot_speedup,score_change
        ;;
    expert_cache)
        draw cache_rate --x cache_rate --y ttft_ms,tpot_ms,decode_ready_rate --hue cache_setup
        ;;
    snapkv)
        draw budget --x snapkv.max_capacity_prompt --y score,kv_bytes,tpot_ms
        ;;
    kv_leaderboard)
        draw bytes --x kv_bytes --y score --hue method
        ;;
    reasoning)
        draw points --y kv_peak_bytes,tpot_ms,new_tokens
        ;;
    prompt_cache)
        draw length --where dataset=needle --x dataset.length --y ttft_ms,ttft_speedup,cold_ttft_ms
        ;;
    cachegen)
        draw size --where cachegen.bandwidth_gbps=3 --x bits_per_value --y kl --hue cachegen.codec
        draw bandwidth --where cachegen.level=2, --where cachegen.codec=text,uniform,released,transform \
            --x cachegen.bandwidth_gbps --y ttft_ms --log xy
        ;;
    banditspec)
        harness parse "$runs/$sweep" --by category -o banditspec-by-category.csv
        harness plot banditspec-by-category.csv -o banditspec-category.png --where dataset=spec_bench \
            --y mean_accepted_tokens,acceptance_rate
        draw batch_size --where batch_size=2,8 --x batch_size --y tokens_per_s,throughput_speedup
        ;;
    esac
done
