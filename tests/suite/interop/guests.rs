//! Real talosctl and kubectl against the simulated guests, over real sockets.

use std::process::Command;
use std::time::{Duration, Instant};

use kedge_sim::guests::{GuestFault, Mode, NodeSummary};
use kedge_sim::hardware::{DiskId, Hardware, Image, ToGuest};
use kedge_sim::referee::ViolationKind;
use kedge_sim::{Kube, NetworkClaim, Serving, Settings, Simulator, claim_network, serve};
use kedge_sys::clock::Clock;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::support::programs::{Run, program};

const NODES: [&str; 3] = ["cp1", "cp2", "w1"];

/// A cluster of Talos 1.12 nodes, built by talosctl alone.
struct Lab {
    simulator: Simulator,
    home: TempDir,
    _serving: Serving,
    _runtime: Runtime,
    network: NetworkClaim,
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !holds() {
        assert!(Instant::now() < deadline, "never saw {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

impl Lab {
    fn build(kube: Kube) -> Self {
        let (runtime, network) = (Runtime::new().unwrap(), claim_network().unwrap());
        let simulator = Simulator::new(
            Settings {
                network: network.number(),
                kube,
                ..Settings::default()
            },
            Clock::System,
        );
        let serving = runtime.block_on(serve(simulator.clone())).unwrap();
        let lab = Self {
            simulator,
            home: TempDir::new().unwrap(),
            _serving: serving,
            _runtime: runtime,
            network,
        };
        let vip = format!("127.{}.1.10", lab.network.number());
        let patch = json!({"machine": {"network": {"interfaces": [{"interface": "eth0", "vip": {"ip": vip}}]}}});
        let generate =
            format!("gen config demo https://{vip}:6443 --config-patch-control-plane {patch}");
        program("talosctl", lab.home.path())
            .args(generate.split(' '))
            .succeed();
        for (number, node) in (1..).zip(NODES) {
            let hardware = Hardware {
                mac: None,
                vmid: number,
                uuid: format!("uuid-of-{node}"),
                disk: DiskId(number.into()),
                image: Image {
                    version: "1.12.6".parse().unwrap(),
                    schematic: None,
                    has_secure_boot: false,
                },
                is_installed: true,
                hostname: node.to_owned(),
                address: lab.address(node).parse().ok(),
                other_addresses: Vec::new(),
                is_uefi: false,
                has_agent_port: false,
                cores: 2,
                memory_mib: 2048,
            };
            lab.simulator
                .with_guests(|guests, now| guests.handle(ToGuest::PowerOn(hardware), now));
        }
        for (node, file) in NODES
            .into_iter()
            .zip(["controlplane", "controlplane", "worker"])
        {
            eventually("maintenance mode", || {
                lab.talosctl(node, "get machinestatus --insecure")
                    .run()
                    .stdout
                    .contains("machine")
            });
            lab.talosctl(node, &format!("apply-config --insecure --file {file}.yaml"))
                .succeed();
        }
        eventually("a bootstrap", || {
            lab.talosctl("cp1", "bootstrap").run().code == Some(0)
        });
        lab.talosctl("cp1", "kubeconfig kubeconfig").succeed();
        eventually("ready nodes", || {
            lab.kubectl("get nodes -o json")
                .run()
                .stdout
                .matches("KubeletReady")
                .count()
                == 3
        });
        lab
    }

    fn address(&self, node: &str) -> String {
        format!(
            "127.{}.1.{}",
            self.network.number(),
            11 + NODES.iter().position(|known| *known == node).unwrap()
        )
    }

    fn node(&self, node: &str) -> NodeSummary {
        self.simulator.inspect().guests.nodes.remove(node).unwrap()
    }

    fn violation_kinds(&self) -> Vec<ViolationKind> {
        self.simulator
            .stats()
            .violations
            .iter()
            .map(|violation| violation.kind)
            .collect()
    }

    /// Through the first control plane, unless the call is insecure.
    fn talosctl(&self, node: &str, arguments: &str) -> Command {
        let endpoint = if arguments.contains("--insecure") {
            node
        } else {
            "cp1"
        };
        let mut command = program("talosctl", self.home.path());
        command
            .args(arguments.split(' '))
            .args(["--talosconfig", "talosconfig"]);
        command.args([
            "--endpoints",
            &self.address(endpoint),
            "--nodes",
            &self.address(node),
        ]);
        command
    }

    fn kubectl(&self, arguments: &str) -> Command {
        let mut command = program("kubectl", self.home.path());
        command
            .args(["--kubeconfig", "kubeconfig"])
            .args(arguments.split(' '));
        command
    }

    fn web_pods_on(&self, node: &str) -> usize {
        self.kubectl(&format!(
            "get pods -l app=web --field-selector spec.nodeName={node} -o name"
        ))
        .succeed()
        .lines()
        .count()
    }

    /// A budget blocks a drain and then allows it, and the referee is content with the reboot that
    /// follows.
    fn drain_past_a_budget(&self) {
        let budget = |spec: &str| {
            let text = format!(
                "{{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {{name: keep-web}}, \
                spec: {{selector: {{matchLabels: {{app: web}}}}, maxUnavailable: {spec}}}}}"
            );
            std::fs::write(self.home.path().join("budget.yaml"), format!("---\n{text}")).unwrap();
            self.kubectl("apply --server-side --validate=false -f budget.yaml")
                .succeed();
        };
        let status = || {
            let budget: Value = serde_json::from_str(
                &self
                    .kubectl("get poddisruptionbudget keep-web -o json")
                    .succeed(),
            )
            .unwrap();
            ["currentHealthy", "disruptionsAllowed"].map(|key| budget["status"][key].as_u64())
        };
        budget("0");
        eventually("a budget that allows nothing", || {
            status() == [Some(6), Some(0)]
        });
        let blocked = self
            .kubectl("drain w1 --ignore-daemonsets --timeout=3s")
            .run();
        assert!(
            blocked.code != Some(0) && blocked.stderr.contains("disruption budget"),
            "{blocked:?}"
        );
        assert_eq!(
            (self.web_pods_on("w1"), self.node("w1").cordoned),
            (2, true)
        );
        budget("2");
        eventually("a budget that allows two", || {
            status() == [Some(6), Some(2)]
        });
        self.kubectl("drain w1 --ignore-daemonsets --timeout=120s")
            .succeed();
        assert_eq!(self.web_pods_on("w1"), 0);
        let boot_id = || {
            self.kubectl("get node w1 -o jsonpath={.status.nodeInfo.bootID}")
                .succeed()
        };
        let before = boot_id();
        self.talosctl("w1", "reboot --wait=false").succeed();
        eventually("the node's return", || {
            boot_id() != before && self.node("w1").ready
        });
        self.kubectl("uncordon w1").succeed();
        assert_eq!(self.violation_kinds(), []);
    }
}

#[test]
#[ignore = "interop"]
fn talosctl_manages_simulated_nodes() {
    let lab = Lab::build(Kube::Embedded);
    let version = lab.talosctl("w1", "version").succeed();
    let server = version.split_once("Server:").unwrap().1;
    assert!(
        server.contains(&lab.address("w1")) && server.contains("v1.12.6"),
        "{version}"
    );
    let members = lab.talosctl("cp1", "etcd members").succeed();
    assert!(
        members.contains("cp1")
            && members.contains(&format!("https://{}:2380", lab.address("cp2"))),
        "{members}"
    );
    assert!(
        lab.talosctl("cp2", "bootstrap")
            .run()
            .stderr
            .contains("etcd data directory is not empty")
    );
    assert!(
        lab.talosctl("w1", "etcd members")
            .run()
            .stderr
            .contains("only available on control plane nodes")
    );
    assert!(
        lab.talosctl("cp2", "etcd status")
            .succeed()
            .contains(&lab.address("cp2"))
    );
    assert!(lab.talosctl("cp2", "services").succeed().contains("etcd"));
    assert!(
        lab.talosctl("cp1", "list /var/lib/etcd")
            .succeed()
            .contains("member")
    );
    assert_eq!(
        lab.talosctl("w1", "read /proc/sys/kernel/random/boot_id")
            .succeed()
            .trim(),
        lab.node("w1").boot_id.unwrap()
    );

    let shown = lab
        .talosctl("w1", "get machineconfig v1alpha1 -o yaml")
        .succeed();
    let applied = std::fs::read_to_string(lab.home.path().join("worker.yaml")).unwrap();
    assert!(
        kedge_base::yaml::documents(&shown).unwrap()[0].expose_json()["spec"] == applied,
        "the config came back changed"
    );
    lab.talosctl(
        "w1",
        r#"patch machineconfig --patch {"machine":{"nodeLabels":{"edited":"by-talosctl"}}}"#,
    )
    .succeed();
    eventually("the label", || {
        lab.kubectl("get nodes -l edited=by-talosctl -o name")
            .succeed()
            == "node/w1\n"
    });
    assert_eq!(
        (lab.node("w1").mode, lab.simulator.stats().reboots["w1"]),
        (Mode::Running, 0)
    );
    assert_eq!(lab.violation_kinds(), []);
}

#[test]
#[ignore = "interop"]
fn kubectl_lists_and_drains_the_embedded_nodes() {
    let lab = Lab::build(Kube::Embedded);
    assert_eq!(
        lab.kubectl("get nodes -o name").succeed(),
        "node/cp1\nnode/cp2\nnode/w1\n"
    );
    lab.drain_past_a_budget();
}

#[test]
#[ignore = "interop"]
fn the_real_kubernetes_is_drained_and_refereed_as_the_embedded_one() {
    let lab = Lab::build(Kube::Real);
    assert!(
        lab.kubectl("get replicasets -o name")
            .succeed()
            .contains("web-"),
        "only real controllers make ReplicaSets"
    );
    lab.drain_past_a_budget();
    lab.kubectl("rollout status deployment/web --timeout=120s")
        .succeed();
    let pod = lab
        .kubectl("-n kube-system get pod kube-apiserver-cp2 -o json")
        .succeed();
    assert!(
        pod.contains("talos.dev/config-version") && pod.contains(r#""phase": "Running""#),
        "{pod}"
    );

    let chart = lab.home.path().join("chart");
    program("helm", lab.home.path())
        .args(["create", "chart"])
        .succeed();
    std::fs::remove_dir_all(chart.join("templates/tests")).unwrap();
    let install = "install hello ./chart --wait --timeout 120s --kubeconfig kubeconfig";
    program("helm", lab.home.path())
        .args(install.split(' '))
        .succeed();
    assert!(
        lab.simulator.inspect().guests.clusters["demo"]
            .workloads
            .contains_key("default/hello-chart")
    );

    lab.simulator
        .inject(GuestFault::LoseKubernetesReplies { count: 1 })
        .unwrap();
    assert_ne!(
        lab.kubectl("annotate node w1 lost=reply").run().code,
        Some(0)
    );
    assert_eq!(lab.node("w1").annotations["lost"], "reply");

    lab.simulator
        .with_guests(|guests, now| guests.person_cordons("w1", true, now))
        .unwrap();
    eventually("the cordon", || {
        lab.kubectl("get node w1")
            .succeed()
            .contains("SchedulingDisabled")
    });
    lab.kubectl("uncordon w1").succeed();
    lab.talosctl("w1", "reboot --wait=false").succeed();
    assert_eq!(
        lab.violation_kinds(),
        [ViolationKind::CordonLifted, ViolationKind::NotDrained]
    );
}
