//! Generated files, read by kedge and by the program that they are for.

mod helm;
mod renovate;
mod talosctl;
mod yaml_maker;

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

fn seeded() -> Xoshiro256PlusPlus {
    let seed = std::env::var("KEDGE_FILE_SEED").map_or(1, |seed| seed.parse().unwrap());
    Xoshiro256PlusPlus::seed_from_u64(seed)
}

/// Generated cases prove nothing if the program refuses most of them.
#[track_caller]
fn assert_agreement(disagreements: &[String], compared: usize, cases: usize) {
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n\n"));
    assert!(compared > cases / 3, "only {compared} of {cases} compared");
}
