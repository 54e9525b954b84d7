//! The real daemon against the simulator. Each step is checked against the simulator's state, not
//! against what kedge reports.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::sandbox::write;
use super::{Sandbox, Shape, node_line};
use crate::daemon::config::Listen;
use crate::daemon::{Config, Daemon};
use crate::reconcile::Listener;
use crate::report::{log, text};
use crate::source::{commit_all, keys_from};
use kedge_base::problem::Problem;
use kedge_model::{Action, Event, EventKind, Role, Version};
use kedge_sim::charts::HELLO_VERSIONS;
use kedge_sim::guests::Service;
use kedge_sim::{GuestFault, Inspection, Kube, Settings};

const RULE: &str = "kedge-home-demo-controlplane";
const BAD_FLAG: &str = "no-such-flag";
const LONGEST_STEP: Duration = Duration::from_secs(120);

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Line {
    Step(String),
    Log(String),
    Alert(String),
    Done(String),
    Command(String),
}

/// With `keep`, everything stays up after the last step, until `stop`.
pub async fn play(
    dir: &Path,
    keep: bool,
    say: fn(Line),
    stop: impl Future<Output = ()>,
) -> Result<(), Problem> {
    let kube = if missing_programs().is_empty() {
        Kube::Real
    } else {
        Kube::Embedded
    };
    let sandbox = Sandbox::start(
        dir,
        Settings {
            kube,
            ..Settings::default()
        },
        Shape::default(),
    )
    .await?;
    let printer = Arc::new(EventPrinter {
        say,
        drifted: Mutex::default(),
    });
    let key = sandbox.dir.join("age.key");
    let any_port = Listen(Some((Ipv4Addr::LOCALHOST, 0).into()));
    let config = Config {
        listen: Some(any_port),
        ..Config::read(&sandbox.dir.join("config.yaml"))?
    };
    let daemon = Daemon::open(config, Arc::new(move || keys_from(&key)), printer.clone())?;
    let script = Script {
        sandbox: &sandbox,
        daemon: &daemon,
        printer: &printer,
    };
    let is_finished = AtomicBool::new(false);
    let run_steps = async {
        script.run_steps().await?;
        is_finished.store(true, Ordering::Relaxed);
        if keep {
            script.print_next_steps();
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    tokio::select! {
        outcome = run_steps => outcome,
        problem = sandbox.answer() => Err(problem),
        outcome = daemon.run(stop) => {
            outcome?;
            if is_finished.load(Ordering::Relaxed) { Ok(()) } else { Err(Problem::new("the demo was interrupted")) }
        }
    }
}

struct EventPrinter {
    say: fn(Line),
    /// The objects on which drift was reported.
    drifted: Mutex<Vec<String>>,
}

impl Listener for EventPrinter {
    fn happened(&self, event: &Event) {
        if let EventKind::Drift { .. } = event.what {
            self.drifted
                .lock()
                .expect("no holder panics")
                .extend(event.object.clone());
        }
        match event.what {
            _ if log::level(&event.what) <= tracing::Level::WARN => {
                (self.say)(Line::Alert(text::event(event)))
            }
            EventKind::Planned { .. } => {}
            EventKind::Step { action, .. }
                if ![Action::Roll, Action::Upgrade].contains(&action) => {}
            _ => (self.say)(Line::Log(text::event(event))),
        }
    }
}

struct Script<'a> {
    sandbox: &'a Sandbox,
    daemon: &'a Daemon,
    printer: &'a EventPrinter,
}

impl Script<'_> {
    async fn run_steps(&self) -> Result<(), Problem> {
        let simulator = &self.sandbox.simulator;
        let say = self.printer.say;
        let settings = simulator.settings();

        say(Line::Step(
            "1. Git declares a cluster of five nodes. The four simulated Proxmox hosts are empty."
                .into(),
        ));
        let is_built = |world: &Inspection| ready(world) == 5 && world.ha_rules.len() == 2;
        self.until(
            "five nodes are Ready, and HA keeps each role apart",
            is_built,
        )
        .await?;

        say(Line::Step(
            "2. Someone deletes the control planes' anti-affinity rule by hand.".into(),
        ));
        simulator
            .as_root("DELETE", &format!("/cluster/ha/rules/{RULE}"), &[])
            .map_err(Problem::new)?;
        let is_alerted = || {
            self.printer
                .drifted
                .lock()
                .expect("no holder panics")
                .iter()
                .any(|object| object.ends_with(RULE))
        };
        self.until("the drift was alerted on, and the rule is back", |world| {
            world.ha_rules.contains_key(RULE) && is_alerted()
        })
        .await?;

        say(Line::Step("3. A pushed commit adds a worker.".into()));
        self.push("clusters/demo.yaml", "Add a worker", |old| {
            old + &node_line(settings, 1, Role::Worker, 3)
        })?;
        self.until("six nodes are Ready", |world| ready(world) == 6)
            .await?;

        let next = settings.talos.next_patch();
        say(Line::Step(format!(
            "4. A commit changes talos/version to {next}. The nodes roll one by one."
        )));
        self.push("talos/version", &format!("Update Talos to {next}"), |_| {
            format!("{next}\n")
        })?;
        let is_rolled = |world: &Inspection| {
            ready(world) == 6
                && runs(world, &next)
                && simulator.stats().reboots.values().eq([&1; 6])
        };
        self.until(
            &format!("every node runs {next}, after one drain and one reboot each"),
            is_rolled,
        )
        .await?;

        self.break_and_revert().await?;

        match settings.kube {
            Kube::Real => self.bump_component().await?,
            Kube::Embedded => self.print_how_to_get_programs(),
        }

        match simulator.stats().violations.first() {
            Some(violation) => {
                return Err(Problem::new(format!(
                    "the simulator's referee saw a broken promise: {violation}"
                )));
            }
            None => say(Line::Done(
                "the referee saw one bootstrap, no lost quorum and never two nodes down".into(),
            )),
        }
        Ok(())
    }

    async fn break_and_revert(&self) -> Result<(), Problem> {
        let simulator = &self.sandbox.simulator;
        let say = self.printer.say;
        let holders = |world: &Inspection| {
            let configs = world
                .guests
                .nodes
                .values()
                .filter_map(|node| node.active_config.as_ref());
            configs
                .filter(|config| config.to_string().contains(BAD_FLAG))
                .count()
        };

        say(Line::Step(
            "5. A patch gives every kubelet a flag that does not exist.".into(),
        ));
        simulator.inject(GuestFault::UnhealthyWithConfig {
            service: Service::Kubelet,
            text: BAD_FLAG.into(),
            node: None,
        })?;
        let patch = format!(
            "all: [{{apiVersion: v1alpha1, kind: KubeletConfig, extraArgs: {{{BAD_FLAG}: 'true'}}}}, "
        );
        // The default of 15 minutes would be a long demo.
        let impatient = "policy:\n  healthTimeout: 5s\n";
        self.push("clusters/demo.yaml", "Tune the kubelet", |old| {
            old.replace("all: [", &patch)
                .replace("policy:\n", impatient)
        })?;
        let is_halted = || {
            self.daemon
                .status()
                .report
                .clusters
                .iter()
                .any(|cluster| cluster.state == "halted")
        };
        self.wait("it broke one node, and the rollout halted there", || {
            is_halted() && holders(&simulator.inspect()) == 1
        })
        .await?;

        say(Line::Step("6. The commit is reverted.".into()));
        self.push("clusters/demo.yaml", "Revert \"Tune the kubelet\"", |old| {
            old.replace(&patch, "all: [")
                .replace(impatient, "policy:\n")
        })?;
        let is_fixed = |world: &Inspection| ready(world) == 6 && holders(world) == 0;
        self.until(
            "that node is healthy again, and no other ever had the flag",
            is_fixed,
        )
        .await
    }

    async fn bump_component(&self) -> Result<(), Problem> {
        let next = HELLO_VERSIONS[1];
        (self.printer.say)(Line::Step(format!(
            "7. A commit changes k8s/hello/version to {next}, as Renovate would."
        )));
        self.push(
            "k8s/hello/version",
            &format!("Update hello to {next}"),
            |_| format!("{next}\n"),
        )?;
        let is_bumped = |_: &Inspection| {
            let pods = self
                .sandbox
                .simulator
                .with_guests(|guests, _| guests.objects("demo", "Pod"));
            let pods = pods
                .iter()
                .filter(|pod| pod["metadata"]["namespace"] == "hello");
            let images = pods.filter_map(|pod| pod["spec"]["containers"][0]["image"].as_str());
            images.map(|image| image.ends_with(next)).eq([true])
        };
        self.until(
            &format!("helm has upgraded the release, and its pod runs {next}"),
            is_bumped,
        )
        .await
    }

    fn print_how_to_get_programs(&self) {
        let say = self.printer.say;
        let missing = missing_programs().join(", ");
        say(Line::Step(format!(
            "7. A component's bump is left out, because PATH lacks {missing}. To get them:"
        )));
        say(Line::Command(
            "micromamba create -p ~/kedge-tools -c conda-forge kubernetes-helm kubernetes-server etcd".into(),
        ));
        say(Line::Command(
            "PATH=~/kedge-tools/bin:$PATH kedge demo".into(),
        ));
    }

    fn push(
        &self,
        path: &str,
        message: &str,
        edit: impl FnOnce(String) -> String,
    ) -> Result<(), Problem> {
        let site = self.sandbox.site();
        let file = self.sandbox.site().join(path);
        let old = std::fs::read_to_string(&file)
            .map_err(|error| Problem::new(error.to_string()).in_file(file.display()))?;
        write(&file, &edit(old), 0o644)?;
        commit_all(&site, message).map(drop)
    }

    async fn until(
        &self,
        outcome: &str,
        holds: impl Fn(&Inspection) -> bool,
    ) -> Result<(), Problem> {
        self.wait(outcome, || {
            self.daemon.status().report.in_sync && holds(&self.sandbox.simulator.inspect())
        })
        .await
    }

    async fn wait(&self, outcome: &str, holds: impl Fn() -> bool) -> Result<(), Problem> {
        let start = Instant::now();
        while !holds() {
            if start.elapsed() > LONGEST_STEP {
                return Err(Problem::new(format!(
                    "the demo failed; it waited in vain until {outcome}"
                )));
            }
            sleep(Duration::from_millis(50)).await;
        }
        (self.printer.say)(Line::Done(format!(
            "{outcome} ({:.1} s)",
            start.elapsed().as_secs_f32()
        )));
        Ok(())
    }

    fn print_next_steps(&self) {
        let program = std::env::current_exe().unwrap_or_else(|_| "kedge".into());
        (self.printer.say)(Line::Step(format!(
            "It all keeps running until Ctrl-C. The status page is at {}. In another terminal, try:",
            self.daemon.url().unwrap_or_default()
        )));
        let commands = [
            format!(
                "cd '{}' && export SOPS_AGE_KEY_FILE=$PWD/age.key && alias kedge='{}'",
                self.sandbox.dir.display(),
                program.display()
            ),
            "kedge status --config config.yaml".into(),
            "sed -i 's/memory: 4096/memory: 6144/' site/clusters/demo.yaml && kedge -C site plan"
                .into(),
            "git -C site commit -am 'Give the nodes more memory'".into(),
            "kedge sim fault . host-down pve2".into(),
            "kedge history --config config.yaml".into(),
            "kedge sim stats .".into(),
        ];
        for command in commands {
            (self.printer.say)(Line::Command(command));
        }
    }
}

/// Of those that a component needs.
fn missing_programs() -> Vec<&'static str> {
    ["helm"]
        .into_iter()
        .chain(Kube::REAL_PROGRAMS)
        .filter(|name| which::which(name).is_err())
        .collect()
}

fn ready(world: &Inspection) -> usize {
    world
        .guests
        .nodes
        .values()
        .filter(|node| node.ready && !node.cordoned)
        .count()
}

fn runs(world: &Inspection, version: &Version) -> bool {
    world
        .guests
        .nodes
        .values()
        .all(|node| node.version == *version)
}
