//! Taking over a cluster that someone else built, and letting go of it again.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use kedge::onboard::{Talosconfig, adopt};
use kedge::reconcile;
use kedge_base::problem::Problems;
use kedge_machineconfig::{Bundle, Inputs, ServiceAccountKey};
use kedge_model::{Action, Role, RunOptions, Scope};
use kedge_sim::Fault;
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use secrecy::ExposeSecret;
use serde_json::json;
use tokio::time::sleep;

use super::Lab;
use super::lab::{HOUR, MINUTE, assert_waits, id_in, interactive, on_talos};
use crate::support::configs::{inputs, parsed, render_with, text};
use crate::support::foreign::{CSI_VOLUME, NODES, address, make_vms};

pub const FILE: &str = "clusters/kube.yaml";
const PASSWORD: &str = "correct-horse-battery";

pub struct Foreign {
    pub lab: Lab,
    pub bundle: Bundle,
}

pub fn adopting() -> RunOptions {
    RunOptions {
        adopt: true,
        ..interactive()
    }
}

impl Foreign {
    /// Its VMs wait for their configs.
    pub async fn unconfigured(talos: &str) -> Self {
        let lab = Lab::without_cluster(on_talos(talos));
        make_vms(&lab.sim).await;
        sleep(MINUTE * 3).await;
        Self {
            bundle: Bundle::generate(lab.clock.now(), ServiceAccountKey::P256),
            lab,
        }
    }

    pub fn inputs(&self, contract: u64, node: usize) -> Inputs {
        let vip = address(&self.lab.sim, 10);
        Inputs {
            cluster_name: "kube".into(),
            endpoint: format!("https://{vip}:6443"),
            vip: Some(vip.into()),
            talos: self.lab.sim.settings().talos.clone(),
            kubernetes: "1.34.3".parse().unwrap(),
            node_name: NODES[node].into(),
            node_address: Some(address(&self.lab.sim, 11 + node).into()),
            installer_image: "ghcr.io/siderolabs/installer:v1.9.0".into(),
            ..inputs(
                contract,
                if node < 3 {
                    Role::ControlPlane
                } else {
                    Role::Worker
                },
            )
        }
    }

    pub async fn run(&self, config: impl Fn(usize) -> String) {
        for (index, node) in NODES.into_iter().enumerate() {
            self.lab.person(|guests, now| {
                guests.person_applies(node, config(index).as_bytes(), Mode::Auto, now)
            });
        }
        sleep(MINUTE * 3).await;
        let bootstrap = kedge_sys::wire::machine::BootstrapRequest::default();
        self.lab
            .talosctl(
                &self.bundle,
                address(&self.lab.sim, 11),
                "Bootstrap",
                bootstrap,
            )
            .await;
        sleep(MINUTE * 6).await;
    }

    pub async fn patched(
        talos: &str,
        contract: u64,
        patches: impl Fn(usize) -> Vec<String>,
    ) -> Self {
        Self::unconfigured(talos)
            .await
            .configured(contract, patches)
            .await
    }

    pub async fn configured(self, contract: u64, patches: impl Fn(usize) -> Vec<String>) -> Self {
        let config = |node| {
            let (inputs, patches) = (self.inputs(contract, node), patches(node));
            let patches = Vec::from_iter(patches.iter().map(String::as_str));
            text(&render_with(&inputs, &self.bundle, &patches).unwrap().config)
        };
        self.run(config).await;
        self
    }

    pub async fn plain() -> Self {
        Self::patched("1.14.3", 14, |_| Vec::new()).await
    }

    /// Adds the draft to the site, and gives it with its notes.
    async fn draft_with(
        &mut self,
        bundles: Vec<Bundle>,
    ) -> Result<(BTreeMap<String, String>, String), Problems> {
        self.draft_all(bundles, &[]).await
    }

    pub async fn draft_all(
        &mut self,
        bundles: Vec<Bundle>,
        components: &[adopt::WantedComponent],
    ) -> Result<(BTreeMap<String, String>, String), Problems> {
        let (now, lab) = (self.lab.clock.now(), &mut self.lab);
        let endpoints = [14, 12].map(|last| address(&lab.sim, last).to_string());
        let talosconfig =
            self.bundle
                .talos_admin(now, HOUR)
                .unwrap()
                .talosconfig("mine", &endpoints, &[]);
        let talosconfig = &Talosconfig(parsed(talosconfig.expose_secret()).remove(0));
        let (request, tree, writes) = (
            adopt::Request {
                cluster: "kube",
                talosconfig,
                context: None,
                bundles,
                components,
            },
            lab.tree(),
            lab.writes(),
        );
        let scaffold = adopt::draft(request, (&tree, &lab.keys), lab.connector(), lab.clock).await;
        assert_eq!(lab.writes(), writes, "adopt wrote");
        let rule = |path: &str| {
            kedge_sops::Creation::from_config(lab.files[".sops.yaml"].as_bytes(), path).map(Some)
        };
        let finished = scaffold?.finish(&tree, &lab.keys, rule, now)?;
        lab.files.extend(finished.files.clone());
        Ok((
            finished.files,
            finished
                .notes
                .iter()
                .map(|note| format!("{note}\n"))
                .collect(),
        ))
    }

    pub async fn draft(&mut self) -> (BTreeMap<String, String>, String) {
        self.draft_with(Vec::new()).await.unwrap()
    }

    /// The draft's plan holds only the marking, after which nothing differs, and a new version
    /// rolls.
    pub async fn assert_is_taken_over(&mut self) {
        let (old, lab) = (self.lab.sim.settings().talos.clone(), &mut self.lab);
        let report = lab.plan().await;
        assert_eq!(
            Vec::from_iter(report.changes.iter().map(|change| change.action)),
            [Action::Adopt],
            "{report:#?}"
        );
        let configs = |lab: &Lab| NODES.map(|node| lab.node(node).active_config);
        let before = configs(lab);
        lab.converge_with(adopting()).await;
        lab.change(FILE, "mode: observe", "mode: enforce");
        let writes = lab.writes();
        lab.converge().await;
        assert_eq!(
            (lab.writes(), lab.reboots(), configs(lab)),
            (writes, vec![0; 4], before)
        );

        lab.change(
            FILE,
            &format!("version: {old}"),
            &format!("version: {}", old.next_patch()),
        );
        lab.converge().await;
        assert_eq!(
            (lab.reboots(), NODES.map(|node| lab.node(node).version)),
            (vec![1; 4], [(); 4].map(|()| old.next_patch()))
        );
        assert!(lab.named("kube-w1").1.config["scsi2"].contains(CSI_VOLUME));
    }
}

fn everyday_patches(node: usize) -> Vec<String> {
    let all = format!(
        "machine:
  network: {{hostname: '${{kedge:node.name}}', nameservers: [127.0.0.53]}}
  sysctls: {{vm.swappiness: '{}'}}
  registries: {{config: {{registry.example: {{auth: {{username: robot, password: {PASSWORD}}}}}}}}}
  features: {{hostDNS: {{$patch: delete}}}}",
        if node == 1 { 20 } else { 10 }
    );
    let control_plane = "cluster: {apiServer: {certSANs: [k8s.example], extraArgs: {enable-aggregator-routing: 'true'}}}";
    [all]
        .into_iter()
        .chain((node < 3).then(|| control_plane.into()))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn the_draft_is_tidy_keeps_secrets_encrypted_and_is_taken_over() {
    let mut foreign = Foreign::patched("1.12.6", 11, everyday_patches).await;
    let (files, notes) = foreign.draft().await;
    assert!(
        files
            .values()
            .all(|text| !text.contains(PASSWORD) && !text.contains("LS0tLS1CRUdJTi"))
    );
    let shown = |(path, text): (&String, &String)| {
        format!(
            "# {path}\n{}",
            if path.contains(".sops.") { "" } else { text }
        )
    };
    insta::assert_snapshot!(files.iter().map(shown).collect::<String>() + "# notes\n" + &notes);
    assert_eq!(
        foreign.lab.load().unwrap().clusters["kube"].bundle,
        foreign.bundle
    );
    foreign.assert_is_taken_over().await;
}

#[tokio::test(start_paused = true)]
async fn the_contract_is_found_and_an_unpatched_cluster_needs_no_patch() {
    for (talos, contract) in [("1.12.6", 12), ("1.14.3", 13), ("1.14.3", 14)] {
        let mut foreign = Foreign::patched(talos, contract, |_| Vec::new()).await;
        let (files, _) = foreign.draft().await;
        assert_eq!(
            Vec::from_iter(files.keys()),
            [FILE, "secrets/kube.sops.yaml"]
        );
        assert!(
            files[FILE].contains(&format!("contract: v1.{contract}")),
            "{}",
            files[FILE]
        );
        assert_eq!(
            foreign.lab.load().unwrap().clusters["kube"].bundle,
            foreign.bundle
        );
        foreign.assert_is_taken_over().await;
    }
}

#[tokio::test(start_paused = true)]
async fn marking_waits_for_consent_and_the_daemon_takes_an_approval() {
    let mut foreign = Foreign::plain().await;
    foreign.draft().await;
    let (writes, lab) = (foreign.lab.writes(), &mut foreign.lab);
    assert_waits(&lab.apply(interactive()).await, "approve");
    lab.start();
    let id = id_in(&lab.wait(HOUR).await);
    assert_eq!(lab.writes(), writes);
    lab.approve(&id);
    lab.settle().await;
    assert!(lab.named("kube-cp1").1.config["description"].starts_with("Mine\n\nkedge {"));
}

#[tokio::test(start_paused = true)]
async fn a_release_leaves_all_as_it_was_found() {
    let mut foreign = Foreign::plain().await;
    let state = |lab: &Lab| {
        let world = lab.world();
        format!(
            "{:#?}",
            (
                Vec::from_iter(world.vms.values().map(|vm| &vm.config)),
                world.ha_resources,
                world.ha_rules
            )
        )
    };
    let found = state(&foreign.lab);
    foreign.draft().await;
    let lab = &mut foreign.lab;
    for is_deleted in [false, true] {
        lab.converge_with(adopting()).await;
        assert_ne!(state(lab), found);
        lab.files.retain(|path, _| !is_deleted || path != FILE);
        let input = lab.input(RunOptions {
            release: Some("kube".into()),
            ..interactive()
        });
        let scope = if is_deleted {
            Scope::Proxmox("lab".into())
        } else {
            Scope::Cluster("kube".into())
        };
        reconcile::apply(&lab.context(&lab.journal), &input, vec![scope]).await;
        assert_eq!((state(lab), lab.reboots()), (found.clone(), vec![0; 4]));
    }
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_read_or_is_another_clusters_is_not_drafted() {
    let mut foreign = Foreign::plain().await;
    let refusal = async |foreign: &mut Foreign, bundles| {
        foreign.draft_with(bundles).await.unwrap_err().to_string()
    };
    let other = Bundle::generate(foreign.lab.clock.now(), ServiceAccountKey::P256);
    assert!(
        refusal(&mut foreign, vec![other])
            .await
            .contains("another cluster's")
    );

    foreign.lab.inject(Fault::ApiUnreachable { host: None });
    assert!(
        refusal(&mut foreign, Vec::new())
            .await
            .contains("cannot reach Proxmox")
    );
    foreign.lab.inject(Fault::ApiReachable);
    foreign.lab.inject(Fault::HostDown {
        host: "pve3".into(),
    });
    assert!(
        refusal(&mut foreign, Vec::new())
            .await
            .contains("kube-cp3 cannot be read")
    );
}

#[tokio::test(start_paused = true)]
async fn a_cluster_is_not_drafted_twice() {
    let mut foreign = Foreign::plain().await;
    foreign.draft().await;
    for path in ["clusters/kube.yaml", "secrets/kube.sops.yaml"] {
        let text = foreign.lab.files.remove(path).unwrap();
        foreign.lab.write(&path.replace("kube", "first"), &text);
    }
    assert!(
        foreign
            .draft_with(Vec::new())
            .await
            .unwrap_err()
            .to_string()
            .contains("the site's cluster `first`")
    );
}

#[tokio::test(start_paused = true)]
async fn the_bundle_may_come_from_a_state_that_holds_several() {
    let mut foreign = Foreign::plain().await;
    let resource = |bundle: &Bundle| {
        let own = bundle.to_node().expose_json();
        let pair =
            |key: &str| json!({"cert": own["certs"][key]["crt"], "key": own["certs"][key]["key"]});
        json!({"type": "talos_machine_secrets", "instances": [{"attributes": {"machine_secrets": {
            "cluster": own["cluster"],
            "secrets": {
                "bootstrap_token": own["secrets"]["bootstraptoken"],
                "secretbox_encryption_secret": own["secrets"]["secretboxencryptionsecret"],
                "aescbc_encryption_secret": null,
            },
            "trustdinfo": own["trustdinfo"],
            "certs": {
                "etcd": pair("etcd"), "k8s": pair("k8s"), "k8s_aggregator": pair("k8saggregator"), "os": pair("os"),
                "k8s_serviceaccount": own["certs"]["k8sserviceaccount"],
            },
        }}}]})
    };
    let other = Bundle::generate(foreign.lab.clock.now(), ServiceAccountKey::P256);
    let state = json!({"version": 4, "resources": [{"type": "proxmox_vm"}, resource(&other), resource(&foreign.bundle)]});
    foreign
        .draft_with(Bundle::all_in(&state.into()).unwrap())
        .await
        .unwrap();
    assert_eq!(
        foreign.lab.load().unwrap().clusters["kube"].bundle,
        foreign.bundle
    );
    let encrypted =
        json!({"encrypted_data": BASE64_STANDARD.encode("state"), "encryption_version": "v0"});
    assert!(
        Bundle::all_in(&encrypted.into())
            .unwrap_err()
            .message
            .contains("encrypted state")
    );
}

#[tokio::test(start_paused = true)]
async fn a_vm_with_another_name_and_a_config_that_no_patch_gives_are_taken_over_too() {
    let mut foreign = Foreign::unconfigured("1.12.6").await;
    let config = |node: usize| {
        let hostname =
            "machine: {network: {hostname: '${kedge:node.name}'}, nodeLabels: {odd: TO-FILL}}";
        let config = text(
            &render_with(&foreign.inputs(11, node), &foreign.bundle, &[hostname])
                .unwrap()
                .config,
        );
        config
            .replace("TO-FILL", if node == 3 { "plain" } else { "other" })
            .replace(
                "machine:\n",
                if node == 3 {
                    "machine:\n  nodeAnnotations: {note: '${kedge:no variable}'}\n"
                } else {
                    "machine:\n"
                },
            )
    };
    foreign.run(config).await;
    foreign
        .lab
        .root_on_vm("kube-cp2", "PUT", "/config", &[("name", "Old.Name")]);
    let (files, notes) = foreign.draft().await;
    assert!(
        files[FILE].contains("name: Old.Name") && notes.contains("whole config of kube-w1"),
        "{notes}"
    );
    foreign.assert_is_taken_over().await;
}
