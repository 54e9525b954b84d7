//! No VM is made whose address or cluster a marked VM holds already, under whatever names that was
//! marked.

use std::net::Ipv4Addr;

use kedge_base::problem::Problem;
use kedge_model::{
    Cluster, Dependency, Health, Mark, MarkedVm, MarkedVms, Nic, NodeSpec, ProxmoxState, UNLEASED,
    USUAL_VOLUME_OWNER, VmSpec, Wait, endpoint_address,
};

/// The cluster is not one that runs already under another name.
pub fn check_cluster<'a>(
    cluster: &Cluster,
    marks: impl IntoIterator<Item = &'a Mark>,
) -> Result<(), Problem> {
    let endpoint = &cluster.network.endpoint;
    // These lead to another place in each cluster.
    let is_relative = [UNLEASED, "//localhost:", "//127.0.0.1:"]
        .iter()
        .any(|host| endpoint.contains(host));
    for mark in marks.into_iter().filter(|mark| !mark.is_of(cluster)) {
        let Mark {
            site,
            cluster: name,
            ..
        } = mark;
        if mark.secrets == cluster.bundle_fingerprint {
            let renamed = if *site == cluster.site {
                format!("cluster `{name}`")
            } else {
                format!("site `{site}`")
            };
            let problem = Problem::new(format!("the name of the live {renamed} cannot change"));
            return Err(problem.hint(
                "restore it; a second cluster needs a secrets bundle and addresses of its own",
            ));
        }
        if mark.endpoint == *endpoint && !is_relative {
            let problem = Problem::new(format!(
                "the live cluster `{name}` of site `{site}` has this endpoint"
            ));
            return Err(
                problem.hint("sites and clusters cannot be renamed: put the old name back, or choose another endpoint")
            );
        }
    }
    Ok(())
}

pub fn check_node(
    marked_vms: &MarkedVms,
    cluster: &Cluster,
    node: &NodeSpec,
    guest: &VmSpec,
) -> Result<(), Wait> {
    check_cluster(cluster, marked_vms.clusters())?;
    check_id_owns_no_volume(marked_vms, guest)?;
    // One bastion reaches every node, so their addresses cannot repeat even on separate networks.
    let holder_of = |address: Ipv4Addr, has_joined: &dyn Fn(&Mark) -> bool| {
        let holds = |mark: &Mark| {
            mark.ip == Some(address) || endpoint_address(&mark.endpoint) == Some(address)
        };
        let mut others = marked_vms.with_address(&address.to_string());
        others.find(|holder| {
            holder
                .node
                .as_ref()
                .is_some_and(|mark| holds(mark) && has_joined(mark))
        })
    };
    let is_foreign = |mark: &Mark| !mark.is_of(cluster);
    let is_another_node =
        |mark: &Mark| is_foreign(mark) || (mark.ip == node.ip && mark.vmid != Some(guest.vmid));
    if let Some((address, holder)) = node
        .ip
        .and_then(|ip| Some((ip, holder_of(ip, &is_another_node)?)))
    {
        return Err(taken(&format!("address {address}"), holder).into());
    }
    if let Some((vip, holder)) = cluster
        .network
        .vip
        .and_then(|vip| Some((vip, holder_of(vip, &is_foreign)?)))
    {
        return Err(taken(&format!("VIP {vip}"), holder).into());
    }
    check_nics(marked_vms, &cluster.site, guest, node.ip)
}

/// The volumes of an id count as those of the VM that has it, and can be destroyed with it.
fn check_id_owns_no_volume(marked_vms: &MarkedVms, guest: &VmSpec) -> Result<(), Problem> {
    let vmid = guest.vmid;
    if vmid == USUAL_VOLUME_OWNER || marked_vms.has_pod_volume_of(vmid) {
        let message = format!("the Proxmox CSI driver keeps pods' volumes under the id {vmid}");
        return Err(Problem::new(message).hint("choose another `vmid`"));
    }
    Ok(())
}

pub fn check_plain(marked_vms: &MarkedVms, site: &str, guest: &VmSpec) -> Result<(), Wait> {
    check_id_owns_no_volume(marked_vms, guest)?;
    check_nics(marked_vms, site, guest, None)?;
    // With DHCP, only the name and the network tell that it is the same VM under a renamed site.
    let nics = Nic::all_in(&guest.settings);
    if nics.iter().any(|nic| !nic.addresses.is_empty()) {
        return Ok(());
    }
    let is_beside = |holder: &MarkedVm| {
        nics.is_empty()
            || nics.iter().any(|nic| {
                holder
                    .nics
                    .iter()
                    .any(|theirs| theirs.network == nic.network)
            })
    };
    match marked_vms
        .plain_named(&guest.name)
        .find(|holder| holder.site != site && is_beside(holder))
    {
        Some(holder) => Err(taken("name", holder).into()),
        None => Ok(()),
    }
}

/// `own` is a node's address, which its settings lack if cloud-init does not give it.
fn check_nics(
    marked_vms: &MarkedVms,
    site: &str,
    guest: &VmSpec,
    own: Option<Ipv4Addr>,
) -> Result<(), Wait> {
    let mut nics = Nic::all_in(&guest.settings);
    if let Some((first, own)) = nics.first_mut().zip(own) {
        first.addresses.insert(own.to_string());
    }
    for nic in &nics {
        for address in nic.addresses_and_mac() {
            let has_it = |theirs: &Nic| {
                theirs.network == nic.network
                    && theirs
                        .addresses_and_mac()
                        .any(|addresses_and_mac| addresses_and_mac == address)
            };
            // The other nodes name a lone control plane's address as their endpoint, which is no
            // claim to it.
            let is_peer = |holder: &MarkedVm| {
                let mark = holder
                    .node
                    .as_ref()
                    .filter(|mark| own.is_some() && mark.site == site);
                mark.is_some_and(|mark| mark.ip != own && endpoint_address(&mark.endpoint) == own)
            };
            let mut others = marked_vms
                .with_address(address)
                .filter(|it| it.vmid != guest.vmid && !is_peer(it));
            match others.find(|holder| holder.nics.iter().any(has_it)) {
                // Git does not give it that address, so kedge is about to remove or readdress it.
                Some(holder) if holder.site == site && holder.node.is_none() => {
                    return Err(Dependency::AddressInUseBy(holder.name.clone()).into());
                }
                Some(holder) => return Err(taken("address", holder).into()),
                None => {}
            }
        }
    }
    Ok(())
}

fn taken(what: &str, holder: &MarkedVm) -> Problem {
    let MarkedVm {
        vmid, name, site, ..
    } = holder;
    let cluster = holder
        .node
        .as_ref()
        .map(|mark| format!(" of cluster `{}`", mark.cluster))
        .unwrap_or_default();
    Problem::new(format!("its {what} is held by VM {vmid}, marked as `{name}`{cluster} of site `{site}`"))
        .hint("if something was renamed, put the old name back; else choose a free one, or remove that VM first")
}

/// Before the first of some VMs is made, any VM that cannot be read may be one of them under an
/// older name.
pub fn check_other_vms_are_readable<'a>(
    proxmox_state: &ProxmoxState,
    mut guests: impl Iterator<Item = &'a VmSpec>,
) -> Result<(), Wait> {
    let unread = proxmox_state
        .listed
        .iter()
        .find(|(_, listed)| listed.unread && !listed.is_template);
    match unread {
        Some((vmid, _)) if guests.all(|guest| !proxmox_state.listed.contains_key(&guest.vmid)) => {
            Err(Health::UnreadVmMayHoldAddress(*vmid).into())
        }
        _ => Ok(()),
    }
}
