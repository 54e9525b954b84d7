//! The calls that take a node down or change what it boots.

use sha2::{Digest, Sha256};
use tonic::Status;

use super::grpc::{Answer, Call, Reply};
use crate::guests::Guests;
use crate::guests::timeline::Wait;
use crate::hardware::Cause;
use crate::referee::Disruption;
use crate::talos::images;
use crate::talos::sequence::Step;
use kedge_sys::wire::common::{ContainerdInstance, ContainerdNamespace};
use kedge_sys::wire::machine::image_service_pull_response::Response as Pulled;
use kedge_sys::wire::machine::lifecycle_service_install_progress::Response as Progress;
use kedge_sys::wire::machine::reset_request::WipeMode;
use kedge_sys::wire::machine::{
    ImagePullRequest, ImageServicePullProgress, ImageServicePullRequest, ImageServicePullResponse,
    LifecycleServiceInstallProgress, LifecycleServiceUpgradeRequest,
    LifecycleServiceUpgradeResponse, Reboot, Reset, ResetRequest, Shutdown, ShutdownRequest,
    Upgrade, UpgradeRequest,
};

pub fn reboot(guests: &mut Guests, call: &Call) -> Answer {
    guests.reboot(call.disk, Cause::Api);
    Ok(Reply::unary(Reboot {
        metadata: None,
        actor_id: guests.timeline.uuid(),
    }))
}

pub fn shutdown(guests: &mut Guests, call: &Call) -> Answer {
    let drain = (!call.request::<ShutdownRequest>()?.force).then_some(Step::Drain);
    guests.begin(
        call.disk,
        Disruption::PowerOff,
        Cause::Api,
        drain.into_iter().chain([Step::Stop, Step::PowerOff]),
    );
    Ok(Reply::unary(Shutdown {
        metadata: None,
        actor_id: guests.timeline.uuid(),
    }))
}

/// An empty request wipes the whole disk, stays in etcd's member list and powers off.
pub fn reset(guests: &mut Guests, call: &Call) -> Answer {
    let request: ResetRequest = call.request()?;
    let partitions = &request.system_partitions_to_wipe;
    let user_disks_only = request.mode() == WipeMode::UserDisks;
    if user_disks_only && !partitions.is_empty() {
        return Err(Status::unknown(
            "reset failed: wipe mode USER_DISKS doesn't support SystemPartitionsToWipe",
        ));
    }
    let is_known = |label: &str| {
        ["STATE", "EPHEMERAL", "META"].contains(&label)
            || (guests.boot(call.disk).since(14)
                && ["ETCD", "CRI", "KUBELET", "LOG"].contains(&label))
    };
    if let Some(spec) = partitions.iter().find(|spec| !is_known(&spec.label)) {
        return Err(Status::unknown(format!(
            "failed to get volume status with label {:?}",
            spec.label
        )));
    }
    let system = !user_disks_only && !partitions.iter().any(|spec| spec.wipe);
    let wipes = |label| {
        system
            || partitions
                .iter()
                .any(|spec| spec.wipe && spec.label == label)
    };
    let mut steps = Vec::new();
    if request.graceful {
        steps.extend([Step::Drain, Step::LeaveEtcd]);
    }
    steps.push(Step::Stop);
    steps.push(Step::Wipe {
        state: wipes("STATE"),
        ephemeral: wipes("EPHEMERAL"),
        system,
    });
    steps.push(if request.reboot {
        Step::Reboot
    } else {
        Step::PowerOff
    });
    guests.begin(call.disk, Disruption::Reset, Cause::Api, steps);
    Ok(Reply::unary(Reset {
        metadata: None,
        actor_id: guests.timeline.uuid(),
    }))
}

pub fn rollback(guests: &mut Guests, call: &Call) -> Answer {
    let disk = &mut guests.machine_mut(call.disk).disk;
    let previous = disk
        .previous
        .as_mut()
        .ok_or_else(|| Status::unknown("cannot rollback: there is no other image"))?;
    std::mem::swap(previous, &mut disk.image);
    disk.fallback = None;
    guests.reboot(call.disk, Cause::Api);
    Ok(Reply::unary(()))
}

/// MachineService.Upgrade: it pulls and checks etcd, acknowledges, and only then drains, installs
/// and reboots.
pub fn upgrade(guests: &mut Guests, call: &Call) -> Answer {
    let request: UpgradeRequest = call.request()?;
    let invalid = |why| {
        Status::unknown(format!(
            "error validating installer image {:?}: {why}",
            request.image
        ))
    };
    let image = guests.registry.pull(&request.image).map_err(invalid)?;
    let image = image.ok_or_else(|| invalid("it holds no installer".to_owned()))?;
    let boot = guests.boot(call.disk);
    if boot.is_control_plane() && !request.force && !(request.preserve && boot.since(12)) {
        guests.check_etcd_for_upgrade(call.disk)?;
    }
    let drain = (!request.stage).then_some(Step::Drain);
    let steps = [Step::Pull].into_iter().chain(drain).chain([
        Step::Stop,
        Step::Install(image),
        Step::Reboot,
    ]);
    guests.begin(call.disk, Disruption::Upgrade, Cause::Api, steps);
    let reply = Upgrade {
        metadata: None,
        ack: "Upgrade request received".into(),
        actor_id: guests.timeline.uuid(),
    };
    Ok(Reply::unary(reply).after(guests.timeline.longest(Wait::Pull)))
}

pub fn pull_legacy(guests: &mut Guests, call: &Call) -> Answer {
    let request: ImagePullRequest = call.request()?;
    place(Some(ContainerdInstance {
        namespace: request.namespace,
        ..Default::default()
    }))?;
    if guests.faults.is_image_missing(&request.reference) {
        return Err(not_pulled(images::not_found(&request.reference)));
    }
    guests
        .registry
        .pull(&request.reference)
        .map_err(not_pulled)?;
    Ok(Reply::unary(()).after(guests.timeline.longest(Wait::Pull)))
}

/// ImageService.Pull, which ends by naming the image by its digest. It skips one that is there.
pub fn pull(guests: &mut Guests, call: &Call) -> Answer {
    let ImageServicePullRequest {
        containerd,
        image_ref,
    } = call.request()?;
    let place = place(containerd)?;
    let image = guests.registry.pull(&image_ref).map_err(not_pulled)?;
    let layer_id = format!("sha256:{}", hex::encode(Sha256::digest(&image_ref)));
    let name = match image_ref.rsplit_once(':') {
        Some((repository, _)) if !image_ref.contains('@') => format!("{repository}@{layer_id}"),
        _ => image_ref.clone(),
    };
    let now = guests.timeline.now();
    let end = now + guests.timeline.longest(Wait::Pull);
    let ends = &mut guests.boot_mut(call.disk).pull_ends;
    let left = *ends.entry((place, image_ref.clone())).or_insert(end) - now;
    guests
        .boot_mut(call.disk)
        .pulled
        .extend([image_ref, name.clone()].map(|name| ((place, name), image.clone())));
    let responses = [
        Pulled::PullProgress(ImageServicePullProgress { layer_id }),
        Pulled::Name(name),
    ];
    let responses = responses.map(|response| ImageServicePullResponse {
        response: Some(response),
    });
    Ok(Reply::stream(responses).after(left.to_std().unwrap_or_default()))
}

/// LifecycleService.Upgrade: it neither checks etcd, drains nor reboots, and a failed install still
/// ends with OK.
pub fn install(guests: &mut Guests, call: &Call) -> Answer {
    let request: LifecycleServiceUpgradeRequest = call.request()?;
    let boot = guests.boot(call.disk);
    if boot.installing.is_some() {
        return Err(Status::failed_precondition(
            "another installation/upgrade is already in progress",
        ));
    }
    let name = request
        .source
        .map(|source| source.image_name)
        .filter(|name| !name.is_empty());
    let name = name.ok_or_else(|| Status::invalid_argument("installer image name is required"))?;
    let Some(Some(image)) = boot
        .pulled
        .get(&(place(request.containerd)?, name.clone()))
        .cloned()
    else {
        return Err(Status::internal(format!(
            "upgrade failed: installer image {name:?} not found in containerd store"
        )));
    };
    let mut progress = vec![Progress::Message(format!(
        "running Talos installer {}\n",
        image.version
    ))];
    let outcome = guests.run_installer(call.disk, &image);
    guests
        .boot_mut(call.disk)
        .log_install(&format!("running Talos installer {}", image.version));
    guests.boot_mut(call.disk).installing = Some(outcome.is_ok().then_some(image));
    match outcome {
        Ok(()) => progress.push(Progress::ExitCode(0)),
        Err(why) => progress.extend([
            Progress::Message(format!("Error: {why}\n")),
            Progress::ExitCode(1),
        ]),
    }
    let wrap = |response| LifecycleServiceUpgradeResponse {
        progress: Some(LifecycleServiceInstallProgress {
            response: Some(response),
        }),
    };
    Ok(Reply::stream(progress.into_iter().map(wrap)).after(guests.timeline.longest(Wait::Install)))
}

fn place(containerd: Option<ContainerdInstance>) -> Result<(i32, i32), Status> {
    let containerd =
        containerd.filter(|containerd| containerd.namespace() != ContainerdNamespace::NsUnknown);
    let containerd = containerd
        .ok_or_else(|| Status::invalid_argument("invalid containerd namespace NS_UNKNOWN"))?;
    Ok((containerd.driver, containerd.namespace))
}

fn not_pulled(why: String) -> Status {
    Status::not_found(format!("error pulling image: {why}"))
}
