//! Talos's Go client against the simulated nodes, over real sockets.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use kedge_machineconfig::Inputs;
use kedge_model::{Role, Version};
use kedge_sim::hardware::{DiskId, Hardware, Image, ToGuest};
use kedge_sim::{NetworkClaim, Serving, Settings, Simulator, claim_network, serve};
use kedge_sys::clock::Clock;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::{Judge, MINORS, assert_none};
use crate::support::configs::inputs;

/// Control planes that Talos's library has configured and bootstrapped, without kedge.
struct Lab {
    judge: Judge,
    simulator: Simulator,
    _serving: Serving,
    _runtime: Runtime,
    network: NetworkClaim,
}

const NODES: [u8; 3] = [1, 2, 3];

impl Lab {
    fn build(talos: u64) -> Self {
        let (runtime, network) = (Runtime::new().unwrap(), claim_network().unwrap());
        let settings = Settings {
            network: network.number(),
            ..Settings::default()
        };
        let simulator = Simulator::new(settings, Clock::System);
        let mut lab = Self {
            judge: Judge::of(talos),
            _serving: runtime.block_on(serve(simulator.clone())).unwrap(),
            simulator,
            _runtime: runtime,
            network,
        };
        let config = lab.judge.generate(&Inputs {
            endpoint: format!("https://{}:6443", lab.address(1)),
            installer_image: lab.installer(&Version::new(1, talos, 1)),
            ..inputs(talos, Role::ControlPlane)
        });
        for node in NODES {
            lab.power_on(node, Version::new(1, talos, 1));
            let first = json!({
                "endpoint": lab.address(node),
                "method": "/machine.MachineService/ApplyConfiguration",
                "request": {"data": BASE64_STANDARD.encode(&config), "mode": "AUTO"},
            });
            lab.eventually(|lab| lab.judge.ask::<Value>("call", first.clone()));
        }
        lab.eventually(|lab| lab.machine(1, "Bootstrap", json!({})));
        for node in NODES {
            lab.wait_until_ready(node);
            let target = lab.target(node);
            assert_eq!(lab.judge.ask("live-config", target), Ok(config.clone()));
        }
        lab
    }

    fn power_on(&self, node: u8, version: Version) {
        let hardware = Hardware {
            mac: Some(format!("bc:24:11:00:00:0{node}")),
            vmid: node.into(),
            uuid: format!("uuid-of-{node}"),
            disk: DiskId(node.into()),
            image: Image {
                version,
                schematic: Some(kedge_machineconfig::Schematic::default().id()),
                has_secure_boot: false,
            },
            is_installed: true,
            hostname: format!("cp{node}"),
            address: self.address(node).parse().ok(),
            other_addresses: Vec::new(),
            is_uefi: false,
            has_agent_port: false,
            cores: 2,
            memory_mib: 2048,
        };
        self.simulator
            .with_guests(|guests, now| guests.handle(ToGuest::PowerOn(hardware), now));
    }

    fn address(&self, node: u8) -> String {
        format!("127.{}.1.{}", self.network.number(), 10 + node)
    }

    fn installer(&self, version: &Version) -> String {
        let schematic = kedge_machineconfig::Schematic::default().id();
        format!("factory.talos.dev/nocloud-installer/{schematic}:{version}")
    }

    /// Through the first node, as with talosctl.
    fn target(&self, node: u8) -> Value {
        json!({"endpoint": self.address(1), "node": self.address(node), "secrets": self.judge.secrets()})
    }

    fn call(&mut self, node: u8, method: &str, request: Value) -> Result<Vec<Value>, String> {
        let mut arguments = self.target(node);
        arguments["method"] = json!(method);
        arguments["request"] = request;
        self.judge.ask("call", arguments)
    }

    /// The one message of a reply of MachineService.
    fn machine(&mut self, node: u8, method: &str, request: Value) -> Result<Value, String> {
        let mut replies = self.call(node, &format!("/machine.MachineService/{method}"), request)?;
        Ok(replies[0]["messages"][0].take())
    }

    fn resources(&mut self, node: u8, namespace: &str, kind: &str) -> Result<Vec<Value>, String> {
        let request = json!({"namespace": namespace, "type": kind});
        let replies = self.call(node, "/cosi.resource.State/List", request)?;
        Ok(replies.iter().map(|it| it["resource"].clone()).collect())
    }

    #[track_caller]
    fn eventually<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<T, String>) -> T {
        let deadline = Instant::now() + Duration::from_secs(180);
        loop {
            match attempt(self) {
                Ok(outcome) => return outcome,
                Err(last) => assert!(Instant::now() < deadline, "{last}"),
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    #[track_caller]
    fn wait_for(&mut self, node: u8, kind: &str, lines: &[&str]) {
        self.eventually(|lab| {
            let found = json!(lab.resources(node, "runtime", kind)?).to_string();
            if lines.iter().all(|line| found.contains(line)) {
                Ok(())
            } else {
                Err(found)
            }
        });
    }

    #[track_caller]
    fn wait_until_ready(&mut self, node: u8) {
        let lines = ["stage: running", "ready: true"];
        self.wait_for(node, "MachineStatuses.runtime.talos.dev", &lines);
    }

    fn members(&mut self) -> BTreeSet<String> {
        let list = self.machine(1, "EtcdMemberList", json!({})).unwrap();
        let members = list["members"].as_array().unwrap().iter();
        members
            .map(|member| member["hostname"].as_str().unwrap().to_owned())
            .collect()
    }

    fn upgrade(&mut self, node: u8, version: &Version) {
        let image = self.installer(version);
        if version.minor().minor < 13 {
            self.machine(node, "Upgrade", json!({"image": image}))
                .unwrap();
            return;
        }
        let containerd = json!({"driver": "CRI", "namespace": "NS_SYSTEM"});
        let pull = json!({"containerd": containerd, "imageRef": image});
        let pulled = self.call(node, "/machine.ImageService/Pull", pull).unwrap();
        let name = &pulled.last().unwrap()["name"];
        let install = json!({"containerd": containerd, "source": {"imageName": name}});
        let progress = self.call(node, "/machine.LifecycleService/Upgrade", install);
        assert_eq!(progress.unwrap().last().unwrap()["progress"]["exitCode"], 0);
        self.machine(node, "Reboot", json!({})).unwrap();
    }
}

#[test]
#[ignore = "interop"]
fn each_releases_client_builds_upgrades_and_shrinks_a_cluster() {
    for talos in MINORS {
        let mut lab = Lab::build(talos);
        assert_eq!(Vec::from_iter(lab.members()), ["cp1", "cp2", "cp3"]);
        let status = lab.machine(2, "EtcdStatus", json!({})).unwrap();
        assert!(status["memberStatus"]["leader"].is_string(), "{status}");
        let again = lab.machine(2, "Bootstrap", json!({})).unwrap_err();
        assert!(again.contains("AlreadyExists"), "{again}");
        let snapshot = lab.call(1, "/machine.MachineService/EtcdSnapshot", json!({}));
        assert!(snapshot.unwrap()[0]["bytes"].is_string());

        let newer = Version::new(1, talos, 2);
        lab.upgrade(2, &newer);
        lab.wait_for(2, "Versions.runtime.talos.dev", &[&newer.to_string()]);
        lab.wait_until_ready(2);
        let version = lab.machine(2, "Version", json!({})).unwrap();
        assert_eq!(version["version"]["tag"], json!(newer));

        lab.machine(3, "EtcdForfeitLeadership", json!({})).unwrap();
        lab.machine(3, "EtcdLeaveCluster", json!({})).unwrap();
        assert_eq!(Vec::from_iter(lab.members()), ["cp1", "cp2"]);
    }
}

/// The simulator writes these by hand, and kedge reads their YAML.
#[test]
#[ignore = "interop"]
fn every_simulated_resource_has_only_keys_and_values_that_talos_has() {
    // Their YAML is not that of their Go type.
    let free_form = [
        "MachineConfigs",
        "StaticPods",
        "Manifests",
        "ResourceDefinitions",
    ];
    let mut found = Vec::new();
    for talos in MINORS {
        let mut lab = Lab::build(talos);
        let definitions = lab.resources(1, "meta", "ResourceDefinitions.meta.cosi.dev");
        let mut judged = 0;
        for definition in definitions.unwrap() {
            let definition = definition["spec"]["yamlSpec"].as_str().unwrap();
            let definition = crate::support::configs::shown(definition)[0].take();
            let [kind, namespace] =
                ["type", "defaultNamespace"].map(|key| definition[key].as_str().unwrap());
            if free_form.contains(&kind.split('.').next().unwrap()) {
                continue;
            }
            for resource in lab.resources(1, namespace, kind).unwrap() {
                let spec = json!({"type": kind, "yaml": resource["spec"]["yamlSpec"]});
                match lab.judge.ask::<bool>("spec", spec) {
                    Ok(_) => judged += 1,
                    Err(refusal) => found.push(format!("1.{talos} {kind}: {refusal}")),
                }
            }
        }
        assert!(
            judged > 12,
            "only {judged} resources on 1.{talos}: {found:#?}"
        );
    }
    assert_none(&found);
}
