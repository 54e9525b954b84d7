//! Plain VMs that set themselves up from an ISO.

mod changes;
mod files;
mod replicas;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use kedge_model::FindingKind;
use kedge_sim::{Fault, Pve};

use super::Lab;
use super::crashes::survives_every_kill;
use super::hosts::{SITE, bare};
use super::lab::{HOUR, MINUTE, assert_finds, destructive, interactive};

pub const DATA: &str = "vms/data.yaml";
const PUBLIC: &str = "#cloud-config\npackages: [qemu-guest-agent]\n";
pub const SECRET: &str = "#cloud-config
packages: [qemu-guest-agent]
write_files: [{path: /etc/token, content: '${kedge:secret:token}'}]
";

/// Each ISO that has been on a host, by its volume.
pub type Isos = Arc<Mutex<BTreeMap<String, Bytes>>>;

/// `more` are further keys of the VM `app`.
pub fn with_data(pve: Pve, data: &str, more: &str) -> Lab {
    let mut lab = Lab::without_cluster(bare(pve));
    lab.set_token("marker-first-token-of-the-app");
    lab.write(DATA, data);
    lab.share(&format!(
        "vms:
  app: {{vmid: 300, image: IMAGE, storage: ceph, memory: 1024, userData: {DATA}, dns: [192.0.2.53], nics: {{net0: {{bridge: vmbr0, ip: 192.0.2.11/24, gateway: 192.0.2.1}}}}, {more}}}"
    ));
    lab
}

impl Lab {
    pub fn set_token(&mut self, value: &str) {
        let secrets = serde_json::json!({"proxmox": {"token": self.sim.token()}, "token": value});
        self.seal("secrets/secrets.sops.yaml", &secrets.to_string());
    }

    /// As host and volume.
    pub fn seeds(&self) -> Vec<(String, String)> {
        let files = self.world().files.into_keys();
        files.filter(|(_, it)| it.contains("kedge-seed")).collect()
    }

    pub fn collect_isos(&mut self) -> Isos {
        let (isos, sim) = (Isos::default(), self.sim.clone());
        let seen = isos.clone();
        self.tap = Some(Arc::new(move |_| {
            let files = sim.inspect().files.into_iter();
            let seeds = files.filter(|((_, it), _)| it.contains("kedge-seed"));
            (seen.lock().unwrap()).extend(seeds.map(|((_, volume), bytes)| (volume, bytes)));
        }));
        isos
    }

    fn drive(&self, name: &str) -> String {
        self.named(name).1.config["scsi30"].clone()
    }
}

#[tokio::test(start_paused = true)]
async fn an_iso_without_secrets_stays_in_place_of_proxmox_s_own_drive() {
    let mut lab = with_data(Pve::V9, PUBLIC, "").build().await;
    let ((_, app), seeds) = (lab.named("app"), lab.seeds());
    assert!(
        seeds.len() == 1 && seeds[0].0 == app.host && lab.drive("app").starts_with(&seeds[0].1)
    );
    assert!(
        app.config.values().all(|it| !it.contains("cloudinit")),
        "{app:?}"
    );

    let (host, volume) = &seeds[0];
    let volume = percent_encoding::utf8_percent_encode(volume, percent_encoding::NON_ALPHANUMERIC);
    lab.root(
        "DELETE",
        &format!("/nodes/{host}/storage/local/content/{volume}"),
        &[],
    );
    tokio::time::sleep(MINUTE).await;
    assert_eq!(lab.seeds(), []);
    lab.converge().await;
    assert_eq!((lab.seeds(), lab.power_cycles()), (seeds, 0));
}

#[tokio::test(start_paused = true)]
async fn a_template_s_cloud_init_drive_gives_way() {
    let mut lab = Lab::without_cluster(Default::default());
    lab.write(DATA, PUBLIC);
    lab.share(&format!(
        "vms: {{app: {{template: 9100, storage: ceph, userData: {DATA}}}}}"
    ));
    let lab = lab.build().await;
    let (vmid, app) = lab.named("app");
    assert!(app.config["ide2"].contains("kedge-seed"), "{app:?}");
    let own = format!("vm-{vmid}-cloudinit");
    assert!(lab.world().volumes.keys().all(|it| !it.contains(&own)));
}

#[tokio::test(start_paused = true)]
async fn an_iso_with_a_secret_goes_once_the_agent_answers_and_never_comes_back() {
    for pve in [Pve::V9, Pve::V8] {
        let mut lab = with_data(pve, SECRET, "agent: true");
        let isos = lab.collect_isos();
        let mut lab = lab.build().await;
        assert_eq!(
            (lab.seeds(), &*lab.drive("app")),
            (vec![], "none,media=cdrom")
        );
        let iso = std::mem::take(&mut *isos.lock().unwrap())
            .pop_first()
            .unwrap()
            .1;
        assert!(String::from_utf8_lossy(&iso).contains("marker-first-token"));
        assert!(!format!("{:?}", lab.named("app")).contains("marker-"));

        lab.root_on_vm("app", "POST", "/status/stop", &[]);
        lab.start();
        lab.wait(HOUR).await;
        assert!(lab.named("app").1.running && isos.lock().unwrap().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_never_answers_is_an_alert_and_never_in_sync() {
    let data = SECRET.replace("qemu-guest-agent", "curl");
    let mut lab = with_data(Pve::V9, &data, "agent: true");
    let report = lab.apply(interactive()).await;
    assert_finds(
        &report,
        FindingKind::Failed,
        &["its secrets still lie in local:iso/kedge-seed"],
    );
    assert!(!report.in_sync && lab.seeds().len() == 1);
    lab.change(SITE, "agent: true", "agent: true, keepIso: true");
    lab.converge().await;
}

#[tokio::test(start_paused = true)]
async fn no_secret_is_uploaded_that_the_token_could_not_delete() {
    let mut lab = with_data(Pve::V9, SECRET, "agent: true");
    lab.inject(Fault::RevokePrivilege {
        privilege: "Datastore.Allocate".into(),
    });
    lab.start();
    lab.wait(MINUTE * 20).await;
    assert!(
        lab.transcript()
            .contains("lacks Datastore.Allocate on /storage/local")
    );
    assert!(lab.seeds().is_empty() && !lab.named("app").1.running);
}

#[tokio::test(start_paused = true)]
async fn an_ha_vm_can_be_migrated_and_recovered_or_is_refused() {
    let mut refused = with_data(Pve::V9, PUBLIC, "ha: true");
    let report = refused.plan().await;
    assert_finds(
        &report,
        FindingKind::Refused,
        &["HA cannot move", "agent: true"],
    );

    let lab = with_data(Pve::V9, PUBLIC, "ha: true, agent: true, host: pve1")
        .build()
        .await;
    assert_eq!(lab.seeds(), []);
    lab.root_on_vm(
        "app",
        "POST",
        "/migrate",
        &[("target", "pve2"), ("online", "1")],
    );
    assert!(
        lab.within(MINUTE * 5, |lab| lab.named("app").1.host == "pve2")
            .await
    );
    lab.inject(Fault::HostDown {
        host: "pve2".into(),
    });
    tokio::time::sleep(MINUTE * 10).await;
    let (_, app) = lab.named("app");
    assert!(app.running && app.host != "pve2", "{app:?}");
}

#[tokio::test(start_paused = true)]
async fn building_and_removing_survive_every_kill_and_leave_no_iso() {
    survives_every_kill(with_data(Pve::V9, SECRET, "agent: true, ha: true")).await;
    let mut lab = with_data(Pve::V8, SECRET, "keepIso: true").build().await;
    lab.share("");
    let mut calm = lab.freezer()().thaw();
    calm.converge_with(destructive()).await;
    assert_eq!((lab.seeds().len(), calm.seeds()), (1, vec![]));
    survives_every_kill(lab).await;
}

#[tokio::test(start_paused = true)]
async fn the_iso_of_a_vm_that_was_deleted_by_hand_goes_and_no_other_does() {
    let mut lab = with_data(Pve::V9, PUBLIC, "").build().await.watched().await;
    let others = Vec::from_iter(
        lab.world()
            .files
            .into_keys()
            .filter(|it| !lab.seeds().contains(it)),
    );
    lab.kill();
    lab.root_on_vm("app", "POST", "/status/stop", &[]);
    tokio::time::sleep(MINUTE).await;
    lab.root_on_vm("app", "DELETE", "", &[]);
    tokio::time::sleep(MINUTE).await;
    lab.share("");
    lab.start();
    lab.wait(MINUTE * 5).await;
    assert_eq!(Vec::from_iter(lab.world().files.into_keys()), others);
}
