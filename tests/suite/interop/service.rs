//! The package under a real systemd, set up as docs/operations.md says. The simulator, the Git
//! server and the tunnel's far end are in the same container.

use serde_json::{Value, json};

use super::container::Container;
use super::package;
use crate::process::eventually;
use crate::support::programs::Run;

/// `$KUBE` is the simulator's Kubernetes.
const SITE: &str = r#"
    cp /usr/bin/kedge /srv/simulator
    systemd-run --setenv PATH="$TOOLS" /srv/simulator sim up /srv/lab --nodes 2 --kube "$KUBE"
    timeout 120 sh -c 'until [ -e /srv/lab/sim.json ]; do sleep 0.1; done'
    cd
    for key in deploy-key tunnel-key signing-key; do ssh-keygen -q -t ed25519 -N '' -f $key; done
    useradd --create-home --password '*' git
    cat deploy-key.pub tunnel-key.pub | install -D --mode 644 /dev/stdin ~git/.ssh/authorized_keys
    sed -i 's/^    ca:/    tunnel: git@127.0.0.1\n&/' /srv/lab/site/kedge.yaml
    git -C /srv/lab/site -c user.name=ops -c user.email=ops@example.org -c gpg.format=ssh \
        commit --all --message 'Use the tunnel' --gpg-sign="$HOME/signing-key"
    git clone --bare --no-hardlinks /srv/lab/site ~git/site.git
    chown -R git: ~git

    cd /etc/kedge
    install -m 600 /srv/lab/age.key age.key
    install -m 640 ~/deploy-key ~/tunnel-key .
    ssh-keyscan 127.0.0.1 > known_hosts
    echo "ops@example.org $(cat ~/signing-key.pub)" > allowed_signers
    sed -i 's|git.example:ops/|127.0.0.1:|; s/# allowedSigners/allowedSigners/; s/^mode: observe/interval: 1s/' config.yaml
"#;
/// Notes what it may do, and then is the real one.
const HELM: &str = r#"
    cp "$TOOLS/helm" /usr/local/lib/helm
    mkdir --mode 777 /srv/open
    install /dev/stdin /usr/local/bin/helm <<'END'
#!/bin/sh
{
    id -un
    grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status
    for file in /etc/kedge/config.yaml /etc/kedge/age.key /home/git /proc/1/status; do
        [ ! -r $file ] || echo "reads $file"
    done
    for folder in /var/lib/kedge /srv/open; do
        [ ! -w $folder ] || echo "writes $folder"
    done
} > /var/lib/kedge/rights.$$ && mv /var/lib/kedge/rights.$$ /var/lib/kedge/rights
exec /usr/local/lib/helm "$@"
END
"#;
/// As 0.1.0's package, which had another sample config, as a conffile.
const EARLIER_PACKAGE: &str = "
    cd /srv
    dpkg-deb --raw-extract /mnt/kedge_*.deb earlier
    { cat earlier/usr/share/kedge/config.yaml; echo '# Earlier'; } > earlier/etc/kedge/config.yaml
    echo /etc/kedge/config.yaml >> earlier/DEBIAN/conffiles
    sed -i 's/^Version:.*/&~earlier/' earlier/DEBIAN/control
    dpkg-deb -Znone --build earlier
";

fn bastion(install: &str, kube: &str) -> Container {
    let bastion = Container::boot();
    package::build(bastion.shared(), "1");
    bastion.run(install);
    assert_eq!(property(&bastion, "ActiveState"), "inactive");
    bastion.run(&format!("KUBE={kube}\n{SITE}"));
    bastion
}

fn property(bastion: &Container, name: &str) -> String {
    bastion.run(&format!("systemctl show --value --property {name} kedge"))
}

fn status(bastion: &Container) -> Value {
    serde_json::from_str(&bastion.run("kedge status --json")).unwrap()
}

#[track_caller]
fn await_sync(bastion: &Container) {
    bastion.wait_for("systemctl show --property StatusText kedge | grep 'in sync (1 cluster)'");
}

fn simulator_stats(bastion: &Container) -> Value {
    let stats = bastion.run("/srv/simulator sim stats /srv/lab");
    let stats: Value = serde_json::from_str(&stats).unwrap();
    assert_eq!(stats["violations"], json!([]));
    stats
}

/// The one block of the manual that starts so.
fn documented(start: &str) -> &'static str {
    let manual = include_str!("../../../docs/operations.md");
    let mut blocks = manual.split("```sh\n");
    let block = blocks.find(|block| block.starts_with(start)).unwrap();
    block.split("```").next().unwrap()
}

#[test]
#[ignore = "interop"]
fn in_its_sandbox_the_service_fetches_checks_signatures_tunnels_and_runs_helm() {
    let bastion = bastion("dpkg --install /mnt/kedge_*.deb", "real");
    bastion.run(HELM);
    // Once systemd says that it has started, it answers.
    bastion.run("systemctl enable --now kedge; kedge status");
    await_sync(&bastion);
    let log = bastion.run("journalctl --unit kedge KEDGE_EVENT=step KEDGE_CLUSTER=demo");
    assert!(log.contains("install hello 1.0.0"), "{log}");
    assert!(
        bastion
            .run("systemctl status --lines 0 --full kedge")
            .contains("ssh -F /etc/kedge/ssh_config")
    );
    assert_eq!(
        bastion.run("cat /var/lib/kedge/rights"),
        "kedge\nCapBnd:\t0000000000000000\nNoNewPrivs:\t1\nSeccomp:\t2\n\
         reads /etc/kedge/config.yaml\nwrites /var/lib/kedge"
    );
    let checks = bastion.run(documented("systemd-run"));
    assert!(checks.contains("takes the token"), "{checks}");

    bastion.run("systemctl stop kedge");
    assert_eq!(property(&bastion, "Result"), "success");
    simulator_stats(&bastion);
}

#[test]
#[ignore = "interop"]
fn mistakes_are_named_a_reload_tells_its_result_and_the_watchdog_restarts() {
    let bastion = bastion("dpkg --install /mnt/kedge_*.deb", "embedded");
    let follow_hint = |words: &str| {
        let ran = bastion.shell("kedge sync").run();
        assert!(ran.stderr.contains(words), "{ran:?}");
        let command = ran.stderr.split("run `").nth(1).unwrap();
        bastion.run(command.split('`').next().unwrap());
    };
    bastion.run("mv /etc/kedge/age.key ~; systemctl start kedge; mv ~/age.key /etc/kedge");
    follow_hint("put the age key in /etc/kedge/age.key");
    await_sync(&bastion);

    let pid = property(&bastion, "MainPID");
    let reload_with = |line: &str| {
        let script = format!(
            "cd /etc/kedge; cp -n config.yaml ~; {{ cat ~/config.yaml; echo '{line}'; }} > config.yaml
            systemctl reload kedge"
        );
        bastion.shell(&script).run().code
    };
    for mistake in ["stateDir: /srv", "listen: off", "mdoe: observe", "mode: ["] {
        assert_eq!(reload_with(mistake), Some(1), "{mistake}");
    }
    bastion.wait_for("journalctl --unit kedge KEDGE_EVENT=alert | grep 'only with a restart'");
    assert_eq!(status(&bastion)["mode"], "enforce");
    assert_eq!(reload_with("mode: observe"), Some(0));
    assert_eq!(status(&bastion)["mode"], "observe");
    assert_eq!(property(&bastion, "MainPID"), pid);

    // A repository on the bastion itself is seldom the service's own.
    bastion.run(
        "echo 'source: {url: /srv/lab/site}' > /etc/kedge/config.yaml; systemctl reload kedge",
    );
    follow_hint("is not owned by");
    bastion.run("kedge sync");

    bastion.run(
        r"printf '[Service]\nWatchdogSec=10s\nRestartSec=0\n' |
            install -D --mode 644 /dev/stdin /etc/systemd/system/kedge.service.d/override.conf
        systemctl daemon-reload; systemctl restart kedge",
    );
    await_sync(&bastion);
    let fed = property(&bastion, "WatchdogTimestampMonotonic");
    eventually("the watchdog fed", || {
        property(&bastion, "WatchdogTimestampMonotonic") != fed
    });
    let pid = property(&bastion, "MainPID");
    bastion.run(&format!("kill -STOP {pid}"));
    bastion.wait_for("journalctl --unit kedge | grep \"Failed with result 'watchdog'\"");
    await_sync(&bastion);
    assert_ne!(property(&bastion, "MainPID"), pid);
    simulator_stats(&bastion);
}

#[test]
#[ignore = "interop"]
fn an_upgrade_asks_nothing_and_restarts_the_daemon_with_its_config_and_its_pause() {
    let install = format!("{EARLIER_PACKAGE}dpkg --install earlier.deb");
    let bastion = bastion(&install, "embedded");
    bastion.run("systemctl enable --now kedge");
    await_sync(&bastion);
    bastion.run("kedge pause");
    let snapshot = || {
        let stats = simulator_stats(&bastion);
        let config = bastion.run("cat /etc/kedge/config.yaml");
        json!([stats["proxmox"]["writes"], stats["reboots"], config])
    };
    let (before, pid) = (snapshot(), property(&bastion, "MainPID"));

    bastion.run("dpkg --install /mnt/kedge_*.deb");
    assert_ne!(property(&bastion, "MainPID"), pid);
    assert_eq!(status(&bastion)["paused"], true);
    bastion.run("kedge resume");
    await_sync(&bastion);
    assert_eq!(snapshot(), before);

    bastion.run("dpkg --remove kedge");
    assert_eq!(property(&bastion, "ActiveState"), "inactive");
    bastion.run(
        "dpkg --purge kedge; test ! -e /etc/kedge/config.yaml
        ls /etc/kedge/age.key /var/lib/kedge/steering.json",
    );
}
