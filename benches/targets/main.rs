//! Measures the release binary against the simulator on loopback. `benches/run` starts this, and
//! docs/performance.md gives the method.

mod building;
mod daemon;
mod growth;
#[path = "../../tests/cost/in_memory.rs"]
mod in_memory;
#[path = "../../tests/cost/inputs.rs"]
mod inputs;
mod memory;
mod passes;
mod peers;
mod process;
mod reaction;
mod replay;
mod rollout;
mod site;
mod sizes;
mod snapshot;
mod table;
mod takeover;
mod upgrade;
#[path = "../../tests/suite/scenario/wires.rs"]
mod wires;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sizes::Sizes;
use table::Row;

/// What the simulator adds to each request.
const LATENCIES: [Duration; 2] = [Duration::ZERO, Duration::from_millis(10)];

type Measure = fn(&mut Sizes) -> Vec<Row>;

const ROWS: [(&str, Measure); 17] = [
    ("proxmox-reads", Sizes::proxmox_reads),
    ("talos-reads", Sizes::talos_reads),
    ("replay", Sizes::replay),
    ("ansible", |_| peers::ansible()),
    ("render", |_| peers::render()),
    ("commit", |_| reaction::commit()),
    ("drift", |_| reaction::drift()),
    ("build", |_| building::rows()),
    ("takeover", |_| takeover::rows()),
    ("memory", |_| memory::rows()),
    ("snapshot", |_| snapshot::rows()),
    ("scale", Sizes::scale),
    ("plan", Sizes::plan),
    ("growth", |_| growth::rows()),
    ("shared-patch", |_| growth::shared_patch()),
    ("rollout", |_| rollout::rows()),
    ("upgrade", |_| upgrade::rows()),
];

fn main() -> ExitCode {
    let (flags, asked): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| word == "--bench");
    // `cargo test --all-targets` starts this too.
    if flags.is_empty() {
        return ExitCode::SUCCESS;
    }
    if let Some(unknown) = asked
        .iter()
        .find(|name| ROWS.iter().all(|(known, _)| known != name))
    {
        eprintln!(
            "there is no row `{unknown}`; the rows are {}",
            ROWS.map(|(name, _)| name).join(", ")
        );
        return ExitCode::FAILURE;
    }
    // The simulator holds a listener and a connection or two for each node.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .expect("a soft limit may be raised");

    let mut sizes = Sizes::default();
    let mut rows = Vec::new();
    let mut outcome = ExitCode::SUCCESS;
    let start = Instant::now();
    for (name, measure) in ROWS
        .into_iter()
        .filter(|(name, _)| asked.is_empty() || asked.iter().any(|it| it == name))
    {
        eprintln!("{:>4} s  {name}", start.elapsed().as_secs());
        // One row that cannot be measured should not cost the others.
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| measure(&mut sizes))) {
            Ok(found) => rows.extend(found.into_iter().map(|row| (name, row))),
            Err(_) => {
                rows.push((name, Row::new("", "failed to run", "", false)));
                outcome = ExitCode::FAILURE;
            }
        }
    }
    print!(
        "{}{}\n{}\n",
        table::targets(&rows),
        sizes.table(),
        table::machine(start.elapsed())
    );
    outcome
}
