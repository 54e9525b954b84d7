//! Making a VM, once all that it is made from is there.

use std::cell::OnceCell;

use super::baseline::{default_hardware, template_hardware};
use super::placement::{self, Placement};
use super::{conflict, settings};
use kedge_base::problem::Problem;
use kedge_model::{
    Action, Cause, Change, Dependency, Desired, Download, Field, Health, LiveVm, NewVm, Next,
    Notes, Operator, PlainKind, PlainMark, Progress, Properties, ProxmoxSpec, ProxmoxState,
    ProxmoxStep, Seen, Step, VmId, VmSource, VmSpec, Wait,
};

/// One Proxmox, as a place for VMs.
pub struct Provisioner<'a> {
    pub site: &'a str,
    pub settings: &'a ProxmoxSpec,
    pub proxmox_state: &'a ProxmoxState,
    desired: &'a Desired,
    placement: OnceCell<Placement>,
}

impl<'a> Provisioner<'a> {
    pub fn new(
        desired: &'a Desired,
        settings: &'a ProxmoxSpec,
        proxmox_state: &'a ProxmoxState,
    ) -> Self {
        Self {
            site: &desired.site,
            settings,
            proxmox_state,
            desired,
            placement: OnceCell::new(),
        }
    }

    /// It covers every cluster's VMs, and a cluster at rest does not need it.
    fn placement(&self) -> &Placement {
        self.placement
            .get_or_init(|| placement::place(self.desired, self.settings, self.proxmox_state))
    }

    /// Where a VM is, or is to be made.
    pub fn host_of<'b>(&'b self, guest: &'b VmSpec) -> Option<&'b String> {
        let live = self
            .proxmox_state
            .listed
            .get(&guest.vmid)
            .filter(|listed| !listed.is_half_made)
            .map(|listed| &listed.host);
        live.or(guest.host.as_ref())
            .or_else(|| self.placement().chosen.get(&guest.vmid)?.as_ref().ok())
    }

    /// Git lists the host under `maintenance`.
    pub fn is_listed(&self, host: &str) -> bool {
        self.settings.maintenance.contains(host)
    }

    pub fn free_mib(&self, host: &str) -> i64 {
        self.placement()
            .free_mib
            .get(host)
            .copied()
            .unwrap_or_default()
    }

    /// The change that lists a VM until it has been in service.
    pub fn creation(&self, guest: &VmSpec, next: Next) -> Change {
        Change::safe(
            guest.object(),
            Action::Create,
            self.create_diff(guest),
            next,
        )
        .caused_by(Cause::Commit)
    }

    /// What a plan shows of a new VM.
    fn create_diff(&self, guest: &VmSpec) -> Vec<Field> {
        let base = match &guest.source {
            VmSource::Template(template) => Field::added("template", template),
            VmSource::Image(image) => Field::added("template", image.name()),
            VmSource::Iso(iso) => Field::added("iso", iso.file()),
            VmSource::Volume(volume) => Field::added("iso", volume),
        };
        let host = Field::added("host", self.host_of(guest).map_or("(none)", String::as_str));
        let mut fields = vec![host, base, Field::added("storage", &guest.storage)];
        fields.extend(
            guest
                .boot_disk
                .gib
                .map(|gib| Field::added("disk", format!("{gib} GiB"))),
        );
        fields.extend(guest.pool.iter().map(|pool| Field::added("pool", pool)));
        fields.extend((guest.user_data.iter()).map(|data| Field::added("user data", &data.once)));
        let volumes = settings::volumes(guest, true)
            .into_iter()
            .chain(settings::volumes(guest, false));
        let declared = settings::hardware(guest)
            .into_iter()
            .chain(volumes)
            .chain(settings::immediate(guest));
        let declared = declared.filter(|(key, _)| key != "name");
        let declared = declared
            .map(|(key, value)| Field::added(&key, settings::shown(&key, &value.to_string())));
        fields.extend(declared.map(|field| settings::redacted_if(guest.is_secret, field)));
        fields
    }

    /// The step that makes a VM, with its mark in `notes`.
    pub fn create(&self, guest: &VmSpec, notes: Notes) -> Next {
        self.check_template_exists(guest)?;
        let host = self.usable_host(guest)?;
        self.check_kept_disks_are_free(guest, host)?;
        if let Some((vmid, _)) = self
            .proxmox_state
            .listed
            .iter()
            .find(|(_, it)| it.unread && it.name.as_ref() == Some(&guest.name))
        {
            return Err(Health::UnreadVmHasName(*vmid).into());
        }
        // A token that only clones need not see the storages.
        let is_checked = |storage: &&str| {
            guest.source.download().is_some() || self.settings.ceph_pools.contains_key(*storage)
        };
        guest
            .storages()
            .filter(is_checked)
            .try_for_each(|storage| self.check_storage(storage, host, "images"))?;
        self.check_can_be_seeded(guest, host)?;
        self.check_vnets_are_up(guest, None, host)?;
        self.check_needed_vms_run(guest)?;
        let vm = NewVm {
            vmid: guest.vmid,
            name: guest.name.clone(),
            host: host.clone(),
            storage: guest.storage.clone(),
            notes,
        };
        let iso = match &guest.source {
            VmSource::Template(_) | VmSource::Image(_) => return self.clone_of_template(guest, vm),
            VmSource::Iso(iso) => self
                .downloaded(host, iso)?
                .ok_or(Dependency::Download(iso.file()))?,
            VmSource::Volume(volume) => volume.clone(),
        };
        let disk = Properties::plain(format!(
            "{}:{}",
            guest.storage,
            guest.boot_disk.wanted_gib()
        ));
        let mut settings = default_hardware(
            disk,
            guest.source.download().is_some_and(|iso| iso.has_agent),
        );
        settings.insert("ide0".into(), Properties::plain(iso).with("media", "cdrom"));
        settings.insert(
            "boot".into(),
            Properties::default().with("order", "scsi0;ide0"),
        );
        Ok(ProxmoxStep::CreateVm {
            vm,
            settings,
            purpose: "create the VM",
        }
        .into())
    }

    /// As far as can be told while its present VM is still there.
    pub fn check_could_be_made(&self, guest: &VmSpec) -> Result<(), Wait> {
        self.check_template_exists(guest)?;
        self.check_needed_vms_run(guest)?;
        if guest.host.is_some() {
            self.check_kept_disks_are_free(guest, self.usable_host(guest)?)?;
        }
        Ok(())
    }

    fn check_needed_vms_run(&self, guest: &VmSpec) -> Result<(), Wait> {
        for needed in &guest.needs {
            let listed = self.proxmox_state.listed.get(&needed.vmid);
            let has_just_started = self
                .proxmox_state
                .inventory
                .running_needed
                .contains(&needed.vmid);
            let runs = listed.is_some_and(|it| {
                let is_it = it.name.as_ref().is_none_or(|name| *name == needed.name);
                is_it && !it.paused && (it.running || has_just_started)
            });
            if !runs {
                return Err(Dependency::Vm(needed.name.clone()).into());
            }
        }
        Ok(())
    }

    fn check_template_exists(&self, guest: &VmSpec) -> Result<(), Problem> {
        let VmSource::Template(template) = guest.source else {
            return Ok(());
        };
        let listed = self.proxmox_state.listed.get(&template);
        if listed.is_some_and(|listed| !listed.container) {
            return Ok(());
        }
        let problem = Problem::new(format!(
            "there is no template {template}, or the token cannot see it"
        ));
        Err(problem.hint("correct `template`, or leave it out and have kedge build one"))
    }

    /// A VM of the same name that has left Git, and still has them attached.
    pub fn holder_of_kept_disks(&self, guest: &VmSpec) -> Option<&'a LiveVm> {
        let mut others = self
            .proxmox_state
            .undeclared_vms
            .iter()
            .filter(|vm| ![guest.vmid, guest.disk_holder].contains(&vm.vmid));
        others.find(|vm| {
            vm.disks()
                .any(|(_, disk)| disk.owner() == Some(guest.disk_holder))
        })
    }

    fn check_kept_disks_are_free(&self, guest: &VmSpec, host: &String) -> Result<(), Wait> {
        if guest.kept_disks().next().is_some()
            && let Some(holder) = self.holder_of_kept_disks(guest)
        {
            return Err(Dependency::KeptDisksInUseBy(holder.vmid).into());
        }
        match self
            .proxmox_state
            .host_of_kept_disks(guest)
            .filter(|theirs| *theirs != host)
        {
            Some(theirs) => {
                let problem = Problem::new(format!(
                    "its kept disks are on {theirs}, in storage that {host} does not share"
                ));
                Err(problem
                    .hint(format!(
                        "make it on {theirs}; or set the CD drive of VM {} to no media, and migrate that to {host}",
                        guest.disk_holder
                    ))
                    .into())
            }
            None => Ok(()),
        }
    }

    fn usable_host<'b>(&'b self, guest: &'b VmSpec) -> Result<&'b String, Wait> {
        let host = match (&guest.host, self.placement().chosen.get(&guest.vmid)) {
            (Some(host), _) | (_, Some(Ok(host))) => host,
            (_, Some(Err(wait))) => return Err(wait.clone()),
            (None, None) => return Err(Progress::ChoosingHost.into()),
        };
        self.proxmox_state.check_host(host)?;
        if self.is_listed(host) {
            return Err(Operator::HostIsListed(host.clone()).into());
        }
        if !self.proxmox_state.is_online(host) {
            return Err(Health::HostOffline(host.clone()).into());
        }
        if self
            .proxmox_state
            .inventory
            .manager
            .in_maintenance
            .contains(host)
        {
            return Err(Health::HostInMaintenance(host.clone()).into());
        }
        Ok(host)
    }

    fn clone_of_template(&self, guest: &VmSpec, vm: NewVm) -> Next {
        let template = self
            .proxmox_state
            .template_for(self.site, guest, &vm.host)
            .expect("its base is a template or an image");
        let template_host = match &guest.source {
            VmSource::Image(image) => match self.support_vm(template, PlainKind::Template) {
                Ok(Some(built)) if built.is_template() => &built.host,
                Err(wait @ Wait::Health(_)) => return Err(wait),
                _ => return Err(Dependency::Template(image.name()).into()),
            },
            _ => &self.proxmox_state.listed[&template].host,
        };
        if !self.proxmox_state.is_online(template_host) {
            return Err(Health::HostOffline(template_host.clone()).into());
        }
        if *template_host != vm.host && self.proxmox_state.is_local(&guest.storage) {
            let host = &vm.host;
            let problem = Problem::new(format!(
                "template {template} is on {template_host}, and cannot be cloned into {} on {host}, which is not shared",
                guest.storage
            ));
            let other_way = match guest.source {
                VmSource::Image(_) => "delete it, and kedge builds another",
                _ => "use shared storage",
            };
            return Err(problem
                .hint(format!("migrate the template to {host}; or {other_way}"))
                .into());
        }
        Ok(ProxmoxStep::CloneVm {
            vm,
            template,
            template_host: template_host.clone(),
        }
        .into())
    }

    /// A template or disk holder of kedge's, or None if its id is free.
    pub fn support_vm(&self, vmid: VmId, kind: PlainKind) -> Result<Option<&'a LiveVm>, Wait> {
        let is_ours = |vm: &LiveVm| vm.plain_mark_of(self.site, kind).is_some();
        match self.proxmox_state.inventory.support_vms.get(&vmid) {
            Some(Seen::Absent) => Ok(None),
            Some(Seen::Known(vm)) if vm.task.is_some() => Err(Progress::VmBeingMade(vmid).into()),
            Some(Seen::Known(vm)) if vm.is_half_made() => Err(conflict(vm).into()),
            Some(Seen::Known(vm)) if is_ours(vm) => Ok(Some(vm)),
            Some(Seen::Known(_)) => {
                let problem = Problem::new(format!(
                    "kedge needs the id {vmid}, where a VM without its mark stands"
                ));
                Err(problem
                    .hint("if that was once kedge's, put its description back")
                    .into())
            }
            Some(Seen::Unknown(why)) if !self.proxmox_state.listed.contains_key(&vmid) => {
                Err(Problem {
                    message: format!("kedge needs the id {vmid}: {}", why.message),
                    ..why.clone()
                }
                .into())
            }
            Some(Seen::Unknown(why)) => Err(Health::SupportVmUnreadable {
                vmid,
                why: why.message.clone(),
            }
            .into()),
            None => Err(Progress::VmNotReadYet(vmid).into()),
        }
    }

    pub fn check_storage(&self, name: &str, host: &str, content: &str) -> Result<(), Wait> {
        let is_there = self
            .proxmox_state
            .inventory
            .storages
            .get(name)
            .is_some_and(|storage| storage.hosts.contains(host));
        if !is_there && self.proxmox_state.inventory.ceph_storages.contains(name) {
            return Err(Dependency::CephPool(name.to_owned()).into());
        }
        Ok(self.proxmox_state.check_storage(name, host, content)?)
    }

    /// Its volume, if the host has it.
    pub fn downloaded(&self, host: &str, download: &Download) -> Result<Option<String>, Wait> {
        let storage = &self.settings.image_storage;
        self.check_storage(storage, host, download.content())?;
        match self
            .proxmox_state
            .inventory
            .files
            .get(&(host.to_owned(), download.content()))
        {
            Some(Ok(files)) => Ok(download.volume_among(files, storage)),
            Some(Err(problem)) => Err(problem.clone().into()),
            None => Err(Progress::StorageNotReadYet {
                storage: storage.clone(),
                host: host.to_owned(),
            }
            .into()),
        }
    }

    /// A VM does not start, and a NIC is not replugged, on a VNet that is not up.
    pub fn check_vnets_are_up(
        &self,
        guest: &VmSpec,
        vm: Option<&LiveVm>,
        host: &str,
    ) -> Result<(), Wait> {
        for vnet in guest
            .new_bridges(vm)
            .filter(|bridge| self.settings.sdn.zone_of(bridge).is_some())
        {
            match self
                .proxmox_state
                .inventory
                .vnets
                .get(host)
                .and_then(|vnets| vnets.get(vnet))
            {
                Some(None) => {}
                Some(Some(why)) => {
                    return Err(Dependency::VnetDown {
                        vnet: vnet.to_owned(),
                        host: host.to_owned(),
                        why: why.clone(),
                    }
                    .into());
                }
                None => {
                    return Err(Dependency::Vnet {
                        vnet: vnet.to_owned(),
                        host: host.to_owned(),
                    }
                    .into());
                }
            }
        }
        Ok(())
    }

    /// The step that makes a VM from an image, to become a template.
    pub fn import(
        &self,
        image: &Download,
        source: String,
        vmid: VmId,
        host: &str,
        storage: &str,
    ) -> Step {
        let disk = Properties::plain(format!("{storage}:0")).with("import-from", source);
        let settings = template_hardware(disk, image.has_agent);
        let notes = Notes(format!("Built from {}", image.url));
        let notes = notes.with_mark(&PlainMark::new(
            self.site,
            PlainKind::Template,
            &image.name(),
            vmid,
            storage,
        ));
        let vm = NewVm {
            vmid,
            name: image.name(),
            host: host.to_owned(),
            storage: storage.to_owned(),
            notes,
        };
        ProxmoxStep::CreateVm {
            vm,
            settings,
            purpose: "import the image",
        }
        .into()
    }
}
