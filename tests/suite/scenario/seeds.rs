//! What the random schedules have in common.

use std::panic::AssertUnwindSafe;

use futures::FutureExt;

/// Those of `KEDGE_SEEDS`, or else of `default`: numbers and ranges, as in `0..200,4711`.
pub fn chosen(default: &str) -> Vec<u64> {
    let text = std::env::var("KEDGE_SEEDS").unwrap_or(default.into());
    let part = |part: &str| match part.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => part.parse().unwrap()..part.parse::<u64>().unwrap() + 1,
    };
    text.split(',').flat_map(part).collect()
}

/// Runs every seed, and then fails with those that did. `run` gives a schedule's number of halts.
pub async fn run_each(seeds: impl IntoIterator<Item = u64>, run: impl AsyncFn(u64) -> usize) {
    let (mut schedules, mut halted, mut failed) = (0, 0, Vec::new());
    for seed in seeds {
        match AssertUnwindSafe(run(seed)).catch_unwind().await {
            Ok(halts) => (schedules, halted) = (schedules + 1, halted + usize::from(halts > 0)),
            Err(_) => failed.push(seed),
        }
    }
    println!("{schedules} schedules passed, {halted} of them with a halt for a true reason");
    assert_eq!(failed, [0u64; 0], "these seeds failed");
}
