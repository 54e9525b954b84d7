//! The seed of a plain VM that has user data: what it holds, and when a start needs one.

use std::sync::Arc;

use secrecy::SecretString;
use serde_json::{Value, json};

use super::settings::SettingsDiff;
use super::{Provisioner, VmDiff};
use kedge_base::problem::Problem;
use kedge_model::{
    AnyMark, Edit, Properties, Seed, SeedRecord, Settings, UserData, VmSpec, Wait, digest, family,
    is_drive,
};

/// It runs before the guest agent can. With one source listed, cloud-init would take a boot without
/// the seed for a new machine's; with several, it looks, finds none and stays off.
const BOOT_HOOK: &str = "#!/bin/sh
cat > /etc/cloud/cloud.cfg.d/99_zz_kedge.cfg <<'END'
datasource_list: [ NoCloud, ConfigDrive, None ]
updates: {network: {when: [boot-new-instance, boot]}}
END
";

impl Provisioner<'_> {
    /// Asked before a VM is made, since it would be of no use without its seed.
    pub fn check_can_be_seeded(&self, guest: &VmSpec, host: &str) -> Result<(), Wait> {
        if guest.user_data.is_none() {
            return Ok(());
        }
        let storage = &self.settings.image_storage;
        self.check_storage(storage, host, "iso")?;
        if guest.must_lose_seed(false, storage, self.proxmox_state) && !guest.expects_agent() {
            return Err(pinned_by_seed(storage).into());
        }
        Ok(())
    }
}

pub fn pinned_by_seed(storage: &str) -> Problem {
    Problem::new(format!("HA cannot move a VM whose user data is in an ISO on {storage}, which is not shared"))
        .hint("give `imageStorage` a shared storage; or set `agent: true` and install qemu-guest-agent, so that kedge can remove the ISO")
}

impl VmDiff<'_> {
    /// It has never booted, so its user data can still change.
    pub fn is_fresh(&self) -> bool {
        !self.vm.running
            && self
                .vm
                .plain_mark
                .as_ref()
                .is_some_and(|mark| !mark.has_run)
    }

    /// A listing that has failed counts as having it.
    pub fn is_seed_missing(&self) -> bool {
        let Provisioner {
            settings,
            proxmox_state,
            ..
        } = self.provisioner;
        let Some(volume) = self.vm.attached_seed() else {
            return false;
        };
        let listed = proxmox_state.inventory.seeds.get(&self.vm.host);
        volume.split(':').next() == Some(&settings.image_storage)
            && matches!(listed, Some(Ok(seeds)) if !seeds.contains(volume))
    }

    /// The seed must name each NIC's MAC, so kedge chooses that of a new one.
    pub(super) fn add_macs(&self, wanted: &mut Settings) {
        let nics = wanted.iter_mut().filter(|(key, _)| family(key) == "net");
        for (slot, nic) in nics.filter(|_| self.guest.user_data.is_some()) {
            if self.vm.device(slot).is_none() {
                *nic = nic.clone().with("macaddr", self.mac(slot));
            }
        }
    }

    fn mac(&self, slot: &str) -> String {
        let nics = [self.guest.settings.get(slot), self.vm.device(slot)];
        let known = nics
            .into_iter()
            .flatten()
            .find_map(|nic| nic.get("macaddr"));
        known.map(str::to_uppercase).unwrap_or_else(|| {
            let hex = digest([self.provisioner.site, &self.guest.name, slot]).to_uppercase();
            (0..5).fold("02".into(), |mac, at| {
                format!("{mac}:{}", &hex[2 * at..][..2])
            })
        })
    }

    /// Adds the seed to what is written before a cold start, if that start needs it.
    pub fn add_seed(&self, diff: &mut SettingsDiff) {
        let (vm, old) = (self.vm, self.vm.seed_record());
        let Some((seed, record)) = self.wanted_seed() else {
            let drive = old.filter(|old| self.is_fresh() && vm.device(&old.slot).is_some());
            diff.delete.extend(drive.map(|old| old.slot.clone()));
            return;
        };
        let is_due = match vm.attached_seed() {
            Some(volume) if self.is_fresh() => volume != seed.volume || self.is_seed_missing(),
            Some(_) => self.is_seed_missing(),
            None => self.is_fresh() || !seed.is_passing,
        };
        if is_due || old.is_none_or(|old| old.boot != record.boot) {
            let drive = Properties::plain(&seed.volume).with("media", "cdrom");
            diff.set.insert(record.slot, drive);
        }
    }

    /// Makes an edit upload and record the seed that it attaches.
    pub(super) fn with_seed(&self, mut edit: Edit) -> Edit {
        let Some(AnyMark::Plain(mark)) = &mut edit.mark else {
            return edit;
        };
        match self.wanted_seed() {
            Some((seed, record))
                if edit.set.get(&record.slot).and_then(|it| it.get("")) == Some(&seed.volume) =>
            {
                mark.seed = Some(record);
                edit.seed = Some(Arc::new(seed));
            }
            None if self.is_fresh() => mark.seed = None,
            _ => {}
        }
        edit
    }

    fn wanted_seed(&self) -> Option<(Seed, SeedRecord)> {
        let Self {
            guest,
            vm,
            provisioner,
            ..
        } = *self;
        let data = guest.user_data.as_ref()?;
        let old = vm.seed_record().filter(|old| !old.slot.is_empty());
        let network = self.network_config();
        let network_text = network.as_ref().map(Value::to_string);
        let boot =
            digest([&network_text, &data.each_boot].map(|it| it.as_deref().unwrap_or_default()));
        let storage = &provisioner.settings.image_storage;
        // The id never changes, so that cloud-init runs nothing twice that is meant to run once.
        let meta = json!({
            "instance-id": format!("kedge-{}-{}", provisioner.site, guest.name),
            "local-hostname": guest.name,
            "public-keys": data.ssh_keys,
        });
        let mut files: Vec<(_, SecretString)> = vec![
            ("meta-data", meta.to_string().into()),
            ("user-data", data.text.clone()),
            ("vendor-data", vendor_data(data).into()),
        ];
        files.extend(network_text.map(|text| ("network-config", text.into())));
        let seed = Seed {
            volume: Seed::volume(
                storage,
                provisioner.site,
                vm.vmid,
                &digest([&data.once, &boot]),
            ),
            files,
            is_passing: guest.must_lose_seed(data.has_secret, storage, provisioner.proxmox_state),
        };
        let record = SeedRecord {
            slot: old
                .map(|old| old.slot.clone())
                .or_else(|| self.free_slot())?,
            once: old
                .filter(|_| !self.is_fresh())
                .map_or(&data.once, |old| &old.once)
                .clone(),
            boot,
            secret: data.has_secret,
        };
        Some((seed, record))
    }

    /// That of a template's cloud-init drive, which has the same label and must go. Otherwise one on
    /// SCSI, since Debian's cloud kernel has no driver for the IDE of a q35 machine.
    fn free_slot(&self) -> Option<String> {
        let mut drives = self.vm.active.iter().filter(|(key, _)| is_drive(key));
        let own =
            drives.find(|(_, drive)| drive.get("").is_some_and(|it| it.contains("cloudinit")));
        let is_free =
            |slot: &String| self.vm.device(slot).is_none() && !self.guest.disks.contains_key(slot);
        let free = || {
            (1..=30)
                .rev()
                .map(|number| format!("scsi{number}"))
                .find(is_free)
        };
        own.map(|(slot, _)| slot.clone()).or_else(free)
    }

    /// With the names and in the form that Proxmox's own drive has. Without one, cloud-init uses DHCP.
    fn network_config(&self) -> Option<Value> {
        let settings = &self.guest.settings;
        let interface = |number: u32| {
            let config = settings.get(&format!("ipconfig{number}"))?;
            let subnet = |(ip, gateway, dhcp, fixed): (&str, &str, &str, &str)| {
                let mut subnet = match config.get(ip)? {
                    "dhcp" => json!({"type": dhcp}),
                    "auto" => json!({"type": "ipv6_slaac"}),
                    address => json!({"type": fixed, "address": address}),
                };
                if let Some(gateway) = config.get(gateway) {
                    subnet["gateway"] = gateway.into();
                }
                Some(subnet)
            };
            let kinds = [
                ("ip", "gw", "dhcp4", "static"),
                ("ip6", "gw6", "dhcp6", "static6"),
            ];
            Some(json!({
                "type": "physical",
                "name": format!("eth{number}"),
                "mac_address": self.mac(&format!("net{number}")).to_lowercase(),
                "subnets": Vec::from_iter(kinds.into_iter().filter_map(subnet)),
            }))
        };
        let mut config = Vec::from_iter((0..32).filter_map(interface));
        if config.is_empty() {
            return None;
        }
        let words = |key| {
            Vec::from_iter(
                settings
                    .get(key)
                    .and_then(|it| it.get(""))
                    .unwrap_or_default()
                    .split_whitespace(),
            )
        };
        let (servers, domains) = (words("nameserver"), words("searchdomain"));
        if !servers.is_empty() || !domains.is_empty() {
            config.push(json!({"type": "nameserver", "address": servers, "search": domains}));
        }
        Some(json!({"version": 1, "config": config}))
    }
}

/// The user's own data overrides it key by key.
fn vendor_data(data: &UserData) -> String {
    let mut config = json!({"manage_etc_hosts": "localhost"});
    if let Some(user) = &data.user {
        config["user"] = json!({"name": user});
    }
    let parts = json!([
        {"type": "text/cloud-boothook", "content": BOOT_HOOK},
        {"type": "text/cloud-config", "content": format!("#cloud-config\n{config}\n")},
    ]);
    format!("#cloud-config-archive\n{parts}\n")
}
