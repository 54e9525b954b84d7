//! The calls that only look at a node.

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use tonic::Status;

use super::grpc::{Answer, Call, Reply};
use crate::guests::Guests;
use crate::talos::machine::{Boot, EtcdService};
use kedge_base::Time;
use kedge_base::yaml::{self, Node};
use kedge_sys::wire::machine::{
    FeaturesInfo, FileInfo, ListRequest, LogsRequest, PlatformInfo, ReadRequest, ServiceEvent,
    ServiceEvents, ServiceHealth, ServiceInfo, ServiceList, Version, VersionInfo,
};

const ETCD_DIRECTORY: &str = "/var/lib/etcd";
const AGENT: &str = "ext-qemu-guest-agent";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub fn version(guests: &mut Guests, call: &Call) -> Answer {
    let tag = guests.boot(call.disk).image.version.to_string();
    Ok(Reply::unary(Version {
        metadata: None,
        version: Some(VersionInfo {
            tag,
            os: "linux".into(),
            arch: "amd64".into(),
            ..Default::default()
        }),
        platform: Some(PlatformInfo {
            name: "nocloud".into(),
            mode: "cloud".into(),
        }),
        features: Some(FeaturesInfo { rbac: true }),
    }))
}

/// The directory itself comes first, so an empty one still gives one entry.
pub fn list(guests: &mut Guests, call: &Call) -> Answer {
    let root = format!("/{}", call.request::<ListRequest>()?.root.trim_matches('/'));
    let boot = guests.boot(call.disk);
    if root != ETCD_DIRECTORY
        || !boot.runs_services()
        || !boot.is_control_plane()
        || boot.etcd == EtcdService::Left
    {
        return Err(Status::unknown(format!(
            "stat {root}: no such file or directory"
        )));
    }
    let entry = |name, relative_name: &str| FileInfo {
        name,
        relative_name: relative_name.to_owned(),
        is_dir: true,
        mode: 1 << 31 | 0o700,
        modified: boot.started.timestamp(),
        ..Default::default()
    };
    let data = guests.machines[&call.disk]
        .disk
        .etcd
        .map(|_| entry(format!("{root}/member"), "member"));
    Ok(Reply::stream([entry(root, ".")].into_iter().chain(data)))
}

pub fn read(guests: &mut Guests, call: &Call) -> Answer {
    match call.request::<ReadRequest>()?.path.as_str() {
        BOOT_ID => Ok(Reply::data(
            format!("{}\n", guests.boot(call.disk).id).as_bytes(),
        )),
        path => Err(Status::not_found(format!(
            "stat {path}: no such file or directory"
        ))),
    }
}

pub fn logs(guests: &mut Guests, call: &Call) -> Answer {
    match call.request::<LogsRequest>()? {
        LogsRequest { namespace, id, .. } if namespace == "system" && id == "machined" => {
            Ok(Reply::data(guests.boot(call.disk).log.as_bytes()))
        }
        LogsRequest { id, .. } => Err(Status::unknown(format!("log {id:?} was not registered"))),
    }
}

pub fn timestamp(time: Time) -> prost_types::Timestamp {
    prost_types::Timestamp {
        seconds: time.timestamp(),
        nanos: time.timestamp_subsec_nanos().cast_signed(),
    }
}

/// Each service's name and state, with its health once it runs.
pub fn service_states(boot: &Boot) -> Vec<(&'static str, &'static str, Option<bool>)> {
    let mut services = vec![
        ("apid", "Running", Some(true)),
        ("machined", "Running", Some(true)),
    ];
    if boot.runs_services() {
        services.push(match boot.kubelet {
            Some(_) => ("kubelet", "Running", Some(boot.kubelet_is_healthy())),
            None => ("kubelet", "Preparing", None),
        });
    }
    if boot.runs_services() && boot.is_control_plane() {
        services.push(("trustd", "Running", Some(true)));
        services.push(match boot.etcd {
            EtcdService::Running { healthy } => ("etcd", "Running", Some(healthy)),
            EtcdService::Waiting | EtcdService::Bootstrapping { .. } => ("etcd", "Preparing", None),
            EtcdService::Failed | EtcdService::JoinTimedOut => ("etcd", "Failed", None),
            EtcdService::Left => ("etcd", "Finished", None),
        });
    }
    if boot.runs_services() && boot.lacks_agent_port {
        services.push((AGENT, "Waiting", None));
    }
    services.sort();
    services
}

pub fn services(guests: &mut Guests, call: &Call) -> Answer {
    let boot = guests.boot(call.disk);
    let describe = |(id, state, healthy): (&str, &str, Option<bool>)| {
        let health = ServiceHealth {
            unknown: healthy.is_none(),
            healthy: healthy == Some(true),
            ..Default::default()
        };
        let kubelet = if id == "kubelet" {
            boot.kubelet.as_ref()
        } else {
            None
        };
        let ts = Some(timestamp(
            kubelet.map_or(boot.started, |kubelet| kubelet.started),
        ));
        let msg = match id {
            AGENT => {
                r#"Waiting for file "/dev/virtio-ports/org.qemu.guest_agent.0" to exist"#.to_owned()
            }
            "etcd" if boot.etcd == EtcdService::JoinTimedOut => {
                "Failed to run pre stage: failed to build initial etcd cluster: timeout".to_owned()
            }
            _ => format!("Service is {state}"),
        };
        let event = ServiceEvent {
            msg,
            state: state.to_owned(),
            ts,
        };
        let events = Some(ServiceEvents {
            events: vec![event],
        });
        ServiceInfo {
            id: id.to_owned(),
            state: state.to_owned(),
            events,
            health: Some(health),
        }
    };
    let services = service_states(guests.boot(call.disk))
        .into_iter()
        .map(describe)
        .collect();
    Ok(Reply::unary(ServiceList {
        metadata: None,
        services,
    }))
}

pub fn kubeconfig(guests: &mut Guests, call: &Call) -> Answer {
    guests.require_control_plane(call.disk, "kubeconfig")?;
    let config = guests.machines[&call.disk]
        .config()
        .ok_or_else(|| Status::failed_precondition("no config"))?;
    let minted = config.kubernetes_ca.mint_admin(guests.timeline.now());
    let (certificate, key) = minted
        .map_err(|error| Status::unknown(format!("error generating admin certificate: {error}")))?;
    let [ca, certificate, key] =
        [&*config.kubernetes_ca.pem, &certificate, &key].map(|pem| BASE64_STANDARD.encode(pem));
    let cluster = &config.cluster_name;
    let user = format!("admin@{}", config.cluster_name);
    let file = yaml::to_text(&[Node::from(json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": cluster, "cluster": {"server": config.endpoint, "certificate-authority-data": ca}}],
        "users": [{"name": user, "user": {"client-certificate-data": certificate, "client-key-data": key}}],
        "contexts": [{"name": user, "context": {"cluster": cluster, "namespace": "default", "user": user}}],
        "current-context": user,
    }))]);
    let mut header = tar::Header::new_ustar();
    header.set_size(file.len() as u64);
    header.set_mode(0o600);
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    archive.append_data(&mut header, "kubeconfig", file.as_bytes())?;
    Ok(Reply::data(&archive.into_inner()?.finish()?))
}
