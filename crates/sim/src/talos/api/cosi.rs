//! Get and List of COSI's state.

use tonic::Status;

use super::ADMIN;
use super::grpc::{Answer, Call, Reply};
use super::inspect::timestamp;
use super::resources::{Item, TYPES};
use crate::guests::Guests;
use kedge_sys::wire::cosi::{
    GetRequest, GetResponse, ListRequest, ListResponse, Metadata, Resource,
};

const NAMESPACES: &str =
    "cluster config controlplane cri etcd files hardware k8s meta network perf runtime secrets";

pub fn get(guests: &mut Guests, call: &Call) -> Answer {
    let GetRequest {
        namespace,
        r#type: name,
        id,
    } = call.request()?;
    let resource = find(guests, call, &namespace, &name, Some(&id))?.pop();
    let missing = || {
        Status::not_found(format!(
            "resource {name}({namespace}/{id}@undefined) doesn't exist"
        ))
    };
    Ok(Reply::stream([GetResponse {
        resource: Some(resource.ok_or_else(missing)?),
    }]))
}

pub fn list(guests: &mut Guests, call: &Call) -> Answer {
    let ListRequest {
        namespace,
        r#type: name,
    } = call.request()?;
    let resources = find(guests, call, &namespace, &name, None)?;
    Ok(Reply::stream(resources.into_iter().map(|resource| {
        ListResponse {
            resource: Some(resource),
        }
    })))
}

fn find(
    guests: &Guests,
    call: &Call,
    namespace: &str,
    name: &str,
    id: Option<&str>,
) -> Result<Vec<Resource>, Status> {
    let boot = guests.boot(call.disk);
    let kind = TYPES
        .iter()
        .find(|kind| kind.name.eq_ignore_ascii_case(name) && boot.since(kind.since));
    let kind = kind.ok_or_else(|| {
        Status::permission_denied(format!("resource type {name:?} is not supported"))
    })?;
    if kind.sensitive {
        call.require(ADMIN)?;
    }
    if !NAMESPACES.split(' ').any(|known| known == namespace) {
        return Err(Status::permission_denied(format!(
            "namespace {namespace:?} is not supported"
        )));
    }
    if kind.namespace != namespace || kind.name != name {
        return Ok(Vec::new());
    }
    let describe = |Item {
                        id,
                        version,
                        updated,
                        annotations,
                        spec,
                    }| Resource {
        metadata: Some(Metadata {
            namespace: namespace.to_owned(),
            r#type: name.to_owned(),
            id,
            version: version.to_string(),
            owner: String::new(),
            phase: "running".to_owned(),
            created: Some(timestamp(boot.started)),
            updated: Some(timestamp(updated.unwrap_or(boot.started))),
            annotations,
        }),
        spec: Some(spec),
    };
    let items = (kind.items)(guests, &guests.machines[&call.disk], boot);
    Ok(items
        .into_iter()
        .filter(|item| id.is_none_or(|id| item.id == id))
        .map(describe)
        .collect())
}
