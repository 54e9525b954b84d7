//! kedge's parsers on replies of real Proxmox VE 8.4 and 9.2. `proxmox-replies.jsonl` has one of
//! each shape that was recorded.

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use kedge_io::clients::proxmox::{Error, ProxmoxClient, RunState};
use kedge_io::clients::{Body, Connector, Fault, Protocol, Tls, Transport};
use kedge_model::{Affinity, ApiAccess, Disarmed, HaState, HaStatus, Trust, VmLock, VmTask};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Debug, Clone, Deserialize)]
struct Reply {
    path: String,
    params: Value,
    status: u16,
    reason: String,
    body: Value,
    #[serde(default)]
    note: String,
}

static REPLIES: LazyLock<Vec<Reply>> = LazyLock::new(|| {
    let lines = include_str!("../data/proxmox-replies.jsonl").lines();
    lines
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
});

impl Connector for Reply {
    fn open(&self, _: Protocol, _: &Tls) -> Result<Arc<dyn Transport>, Fault> {
        Ok(Arc::new(self.clone()))
    }

    fn open_tunnel(
        &self,
        _: &[url::Url],
        _: &[url::Url],
        tls: &Tls,
    ) -> Result<Arc<dyn Transport>, Fault> {
        self.open(Protocol::Http, tls)
    }
}

/// Any other list is empty.
#[async_trait]
impl Transport for Reply {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Fault> {
        let uri = request.uri();
        let is_type = self.params["type"]
            .as_str()
            .is_none_or(|kind| uri.query().unwrap_or_default().ends_with(kind));
        let (status, body) = if uri.path().ends_with(&self.path) && is_type {
            (self.status, self.body.clone())
        } else {
            (200, json!({"data": []}))
        };
        let reason = hyper::ext::ReasonPhrase::try_from(self.reason.clone()).unwrap();
        let body = Full::from(body.to_string()).map_err(|never| match never {});
        Ok(Response::builder()
            .status(status)
            .extension(reason)
            .body(body.boxed_unsync())
            .unwrap())
    }
}

impl Reply {
    fn client(&self) -> ProxmoxClient {
        let access = ApiAccess {
            endpoints: vec!["https://127.0.0.1:8006".parse().unwrap()],
            token: "kedge@pve!gitops=secret".into(),
            trust: Trust::SystemRoots,
            tunnels: Vec::new(),
            requests: 1,
        };
        ProxmoxClient::new(self, &access)
    }

    fn rows(&self) -> &[Value] {
        self.body["data"].as_array().unwrap()
    }

    fn count(&self, holds: impl Fn(&Value) -> bool) -> usize {
        self.rows().iter().filter(|row| holds(row)).count()
    }

    fn segment(&self, index: usize) -> &str {
        self.path.split('/').nth(index + 1).unwrap()
    }

    /// The host and the vmid of a path below a VM.
    fn vm(&self) -> (&str, u32) {
        (self.segment(1), self.segment(3).parse().unwrap())
    }
}

/// The successful replies to the paths that end so. There must be one.
fn replies(end: &str) -> Vec<&'static Reply> {
    let found: Vec<_> = REPLIES
        .iter()
        .filter(|reply| reply.status == 200 && reply.path.ends_with(end))
        .collect();
    assert!(!found.is_empty(), "no reply to {end}");
    found
}

fn noted(note: &str, end: &str) -> &'static Reply {
    replies(end)
        .into_iter()
        .find(|reply| reply.note == note)
        .unwrap()
}

fn failure(status: u16, end: &str) -> &'static Reply {
    REPLIES
        .iter()
        .find(|reply| reply.status == status && reply.path.ends_with(end))
        .unwrap()
}

#[tokio::test]
async fn hosts_guests_and_storages_lose_no_row() {
    for reply in replies("/cluster/status") {
        let hosts = reply.client().hosts().await.unwrap().unwrap();
        assert_eq!(hosts.len(), reply.count(|row| row["type"] == "node"));
        assert_eq!(
            hosts.values().filter(|online| **online).count(),
            reply.count(|row| row["online"] == 1)
        );
    }
    for reply in replies("/cluster/resources") {
        let client = reply.client();
        let (capacities, storages) = client.capacities().await.unwrap();
        let guests = client.guests().await.unwrap();
        let places = storages
            .values()
            .map(|it| it.hosts.len() + it.inactive_on.len());
        assert_eq!(
            guests.len() + capacities.len() + places.sum::<usize>(),
            reply.rows().len()
        );
        for row in reply.rows().iter().filter(|row| row["status"] == "online") {
            let has = capacities[row["node"].as_str().unwrap()];
            assert!(has.cpus == 2 && has.memory_mib > 1024, "{row}");
        }
        let running = guests
            .values()
            .filter(|guest| guest.running && !guest.paused);
        assert_eq!(
            running.count(),
            reply.count(|row| row["status"] == "running")
        );
        let active = storages.values().map(|storage| storage.hosts.len());
        assert_eq!(
            active.sum::<usize>(),
            reply.count(|row| row["status"] == "available")
        );
    }
}

#[tokio::test]
async fn a_vms_config_keeps_every_key_its_mark_and_its_disks() {
    for reply in replies("/pending") {
        let (host, vmid) = reply.vm();
        let vm = reply.client().vm(host, vmid).await.unwrap().unwrap();
        assert_eq!(vm.digest.len(), 40);
        let is_setting = |row: &Value| row["key"] != "digest" && row["key"] != "description";
        assert_eq!(
            vm.active.len(),
            reply.count(|row| is_setting(row) && !row["value"].is_null())
        );
        assert_eq!(
            vm.pending.len(),
            reply.count(|row| !row["pending"].is_null() || !row["delete"].is_null())
        );
        let has_own_mark = vm.notes.0.contains(&format!("\"vmid\":{vmid}"));
        assert_eq!(
            vm.mark.is_some() || vm.plain_mark.is_some(),
            has_own_mark,
            "{reply:?}"
        );
        assert_eq!(vm.mac().is_some(), vm.active.contains_key("net0"));
        for (slot, disk) in vm.disks().filter(|(slot, _)| !slot.starts_with("unused")) {
            assert!(
                disk.storage().is_some() && disk.bytes().is_some(),
                "{slot}: {disk}"
            );
        }
    }
    for reply in replies("/qemu") {
        let uptimes = reply.client().uptimes(reply.segment(1)).await.unwrap();
        assert_eq!(uptimes.len(), reply.rows().len());
        assert_eq!(
            uptimes.values().flatten().count(),
            reply.count(|row| row["status"] == "running")
        );
    }
}

#[tokio::test]
async fn every_ha_state_and_rule_is_one_that_kedge_knows() {
    for reply in replies("/cluster/ha/resources") {
        let resources = reply.client().ha_resources().await.unwrap();
        assert_eq!(resources.len(), reply.rows().len());
        assert!(
            !resources
                .values()
                .any(|it| matches!(it.state, HaState::Other(_)))
        );
    }
    for reply in replies("/cluster/ha/rules") {
        let rules = reply.client().ha_rules().await.unwrap().unwrap();
        assert_eq!(rules.len(), reply.rows().len());
        for rule in rules {
            assert!(!matches!(rule.affinity, Affinity::Other(_)) && rule.digest.is_some());
            assert_eq!(rule.rule().members.len(), rule.resources.len());
        }
    }
    assert_eq!(
        failure(501, "/ha/rules").client().ha_rules().await.unwrap(),
        None
    );
    for reply in replies("/manager_status") {
        let manager = reply.client().ha_manager().await.unwrap();
        let disarmed = match reply.note.as_str() {
            "disarm: freeze, done" => Some(Disarmed::Freeze),
            "disarm: ignore, done" => Some(Disarmed::Ignore),
            _ => None,
        };
        assert_eq!(manager.disarmed, disarmed);
        let hosts = reply.body["data"]["manager_status"]["node_status"].as_object();
        assert_eq!(manager.hosts, hosts.map_or(0, |hosts| hosts.len()));
    }
    let frozen = noted("disarm: freeze", "/resources")
        .client()
        .guests()
        .await
        .unwrap();
    assert_eq!(frozen[&852].ha_status, Some(HaStatus::Freeze));
}

#[tokio::test]
async fn the_sdn_shows_what_is_applied_and_what_is_staged() {
    for reply in ["/sdn/zones", "/sdn/vnets"].into_iter().flat_map(replies) {
        let sdn = reply.client().sdn(&[]).await.unwrap();
        assert_eq!(sdn.objects.len(), reply.rows().len());
        let new = sdn
            .objects
            .values()
            .filter(|object| object.applied.is_none());
        assert_eq!(new.count(), reply.count(|row| row["state"] == "new"));
        let mtus = reply.client().zone_mtus().await.unwrap();
        assert_eq!(mtus.len(), reply.count(|row| !row["mtu"].is_null()));
    }
    for reply in replies("/content")
        .into_iter()
        .filter(|reply| reply.segment(2) == "sdn")
    {
        let states = reply
            .client()
            .vnet_states(reply.segment(1), reply.segment(4))
            .await
            .unwrap();
        let up = states.values().filter(|why| why.is_none());
        assert_eq!(up.count(), reply.count(|row| row["status"] == "available"));
    }
    for reply in replies("/network")
        .into_iter()
        .filter(|reply| reply.params["type"].is_string())
    {
        assert!(
            reply
                .client()
                .bridges(reply.segment(1))
                .await
                .unwrap()
                .contains_key("vmbr0")
        );
    }
    assert!(
        failure(501, "/fabrics/all")
            .client()
            .staged_routing()
            .await
            .unwrap()
            .is_empty()
    );
}

#[tokio::test]
async fn proxmox_at_its_own_work_is_recognised() {
    let paused = noted("paused", "/current")
        .client()
        .run_state("pve3", 834)
        .await;
    assert_eq!(paused.unwrap(), RunState::Paused("paused".into()));
    let listed = noted("paused: 13 s later", "/resources")
        .client()
        .guests()
        .await
        .unwrap();
    assert!(listed[&834].running && listed[&834].paused);

    let backed_up = noted("backup: in progress", "/pending")
        .client()
        .vm("pve1", 841)
        .await;
    assert_eq!(backed_up.unwrap().unwrap().lock(), Some(VmLock::Backup));
    let tasks = noted("restore over: active tasks by vmid", "/tasks").client();
    assert_eq!(
        tasks.writing_task("pve1", 841).await.unwrap(),
        Some(VmTask::Restore)
    );

    let tasks = noted("failed start: task list", "/tasks").client();
    let why = tasks.start_failure("pve1", 833).await.unwrap();
    assert_eq!(why.as_deref(), Some("bridge 'nobr' does not exist"));
}

#[tokio::test]
async fn absence_is_told_from_failure() {
    let gone = failure(500, "/pending");
    let (host, vmid) = gone.vm();
    assert!(gone.client().vm(host, vmid).await.unwrap().is_none());

    let dead = failure(595, "/pending");
    let (host, vmid) = dead.vm();
    let error = dead.client().vm(host, vmid).await.unwrap_err();
    assert!(error.says("Connection timed out") && !error.is_uncertain());

    assert!(
        !failure(400, "/nextid")
            .client()
            .is_free(698_041_022)
            .await
            .unwrap()
    );
    assert!(
        replies("/nextid")[0]
            .client()
            .is_free(698_041_022)
            .await
            .unwrap()
    );
    let forbidden = failure(403, "/ha/rules").client().ha_rules().await;
    assert!(matches!(forbidden, Err(Error::Api { status: 403, .. })));
}

#[tokio::test]
async fn privileges_pools_and_files_are_listed() {
    for reply in replies("/permissions") {
        let path = reply.params["path"].as_str().unwrap();
        let held = reply.client().privileges(path).await.unwrap();
        assert_eq!(
            held.len(),
            reply.body["data"][path]
                .as_object()
                .map_or(0, |all| all.len())
        );
    }
    for reply in replies("/pools") {
        assert_eq!(
            reply.client().pools().await.unwrap().len(),
            reply.rows().len()
        );
    }
    for reply in replies("/local/content") {
        let files = reply
            .client()
            .files(reply.segment(1), "local", "import")
            .await
            .unwrap();
        assert_eq!(files.len(), reply.rows().len());
        assert!(files.iter().all(|file| file.starts_with("local:")));
    }
}
