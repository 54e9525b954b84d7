//! What the daemon stores is synced to the disk, as strace sees it.

use crate::process::{Site, eventually};
use crate::support::programs::Run;

#[test]
#[ignore = "interop"]
fn what_is_stored_is_synced_before_the_daemon_goes_on() {
    let site = Site::of(1);
    let mut traced = site.real(
        "strace --daemonize --follow-forks --seccomp-bpf --decode-fds --trace=fsync --output=trace",
    );
    traced
        .arg(env!("CARGO_BIN_EXE_kedge"))
        .args(["run", "--config", "config.yaml"])
        .env("SOPS_AGE_KEY_FILE", "age.key");
    let daemon = site.start(&mut traced);
    eventually("a build", || site.status()["inSync"] == true);
    site.control("pause").succeed();
    assert_eq!(daemon.stop(), Some(0));
    eventually("the trace's end", || {
        site.read("../trace").ends_with("+++ exited with 0 +++\n")
    });

    // Each call, as its thread and its path in the state directory.
    let trace = site.read("../trace");
    let calls = Vec::from_iter(trace.lines().filter_map(|line| {
        let path = line.split_once("/state")?.1.split_once('>')?.0;
        Some((line.split(' ').next()?, path))
    }));
    for part in ["/journal/conf", "/bootstrapped/", "/objects/pack/"] {
        assert!(calls.iter().any(|(_, path)| path.contains(part)), "{trace}");
    }
    // sled's timer also syncs, but later, and on a thread of its own. The pause goes into the
    // journal first, and then into a new file.
    let pause = calls
        .iter()
        .rposition(|(_, path)| path.starts_with("/.tmp"));
    let (earlier, later) = calls.split_at(pause.unwrap());
    let before = earlier.iter().rfind(|(thread, _)| *thread == later[0].0);
    assert_eq!(
        before.map(|(_, path)| *path),
        Some("/journal/db"),
        "{trace}"
    );
}
