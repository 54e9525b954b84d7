//! The keys of a VM's config, and the fields of those that are property strings.

use super::schema::{Group, Kind, Table, alias, find, flag, integer, number, text};
use super::{cpu, formats};
use crate::Pve;

pub const NIC_MODELS: &str = "e1000 e1000-82540em e1000-82544gc e1000-82545em e1000e i82551 i82557b i82559er \
    ne2k_isa ne2k_pci pcnet rtl8139 virtio vmxnet3";
const RANGES: &str = r"\d+(-\d+)?(;\d+(-\d+)?)*";
const IMAGE_FORMATS: &str = "raw qcow qed qcow2 vmdk cloop";

const NIC: Group = &[
    text("model").one_of(NIC_MODELS).default_key().required(),
    text(NIC_MODELS).naming("model", "macaddr"),
    text("macaddr").is(formats::mac),
    text("bridge").is(formats::bridge_id),
    flag("firewall link_down"),
    flag("host-tunnel").in_9(),
    integer("mtu").between(1, 65520),
    integer("queues").between(0, 64),
    number("rate").at_least(0),
    integer("tag").between(1, 4094),
    text("trunks").like(RANGES),
];

const VOLUME: Group = &[
    text("file")
        .is(formats::drive_file)
        .default_key()
        .required(),
    alias("volume", "file"),
    text("size").is(formats::disk_size),
];
const IMPORT: Group = &[text("import-from").is(formats::volume_or_path)];

const DRIVE: Group = &[
    text("format").one_of(IMAGE_FORMATS),
    text("aio").one_of("native threads io_uring"),
    flag("backup detect_zeroes replicate shared snapshot"),
    integer("bps bps_rd bps_wr iops iops_rd iops_wr iops_max iops_rd_max iops_wr_max"),
    number("mbps mbps_rd mbps_wr mbps_max mbps_rd_max mbps_wr_max"),
    integer("bps_max_length bps_rd_max_length bps_wr_max_length").at_least(1),
    integer("iops_max_length iops_rd_max_length iops_wr_max_length").at_least(1),
    alias("bps_rd_length", "bps_rd_max_length"),
    alias("bps_wr_length", "bps_wr_max_length"),
    alias("iops_rd_length", "iops_rd_max_length"),
    alias("iops_wr_length", "iops_wr_max_length"),
    text("cache").one_of("none writethrough writeback unsafe directsync"),
    text("discard").one_of("ignore on"),
    text("media").one_of("cdrom disk"),
    text("rerror").one_of("ignore report stop"),
    text("werror").one_of("enospc ignore report stop"),
    text("serial").is(formats::url_encoded).longest(60),
    integer("cyls heads secs").in_8(),
    text("trans").one_of("none lba auto").in_8(),
];
const EMULATED: Group = &[flag("ssd"), text("wwn").like("0x[[:xdigit:]]{16}")];
const PARAVIRTUAL: Group = &[flag("iothread ro")];
const IDE: Group = &[text("model").is(formats::url_encoded).longest(120)];
const SCSI: Group = &[
    integer("queues").at_least(2),
    flag("scsiblock"),
    text("product").like(r"[\w\s-]{0,16}"),
    text("vendor").like(r"[\w\s-]{0,8}"),
];
const EFI: Group = &[
    text("format").one_of(IMAGE_FORMATS),
    text("efitype").one_of("2m 4m"),
    text("ms-cert").one_of("2011 2023 2023w 2023k"),
    flag("pre-enrolled-keys"),
];
const TPM: Group = &[
    text("version").one_of("v1.2 v2.0"),
    text("format").one_of("raw qcow2 vmdk").in_9(),
];
const UNUSED: Group = &[
    text("file").is(formats::volume_id).default_key().required(),
    alias("volume", "file"),
];

const AGENT: Group = &[
    flag("enabled").default_key().required(),
    flag("fstrim_cloned_disks"),
    flag("freeze-fs-on-backup").in_8(),
    flag("freeze-fs").in_9(),
    alias("freeze-fs-on-backup guest-fsfreeze", "freeze-fs").in_9(),
    text("type").one_of("virtio isa"),
];

const CPU: Group = &[
    text("cputype").default_key(),
    text("flags").like(r"[+-][\w.-]+(;[+-][\w.-]+)*"),
    flag("hidden"),
    text("hv-vendor-id").like("[[:alnum:]]{1,12}"),
    text("phys-bits").is(formats::address_bits),
    integer("guest-phys-bits").between(32, 64).in_9(),
    integer("level").between(0, 4_294_967_295).in_9(),
    text("reported-model"),
];

const IP_CONFIG: Group = &[
    text("ip").is(formats::ipv4_config),
    text("gw").is(formats::ipv4).needs("ip"),
    text("ip6").is(formats::ipv6_config),
    text("gw6").is(formats::ipv6).needs("ip6"),
];

const SMBIOS: Group = &[
    text("uuid").like("[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}"),
    flag("base64"),
    text("family manufacturer product serial sku version").like("[[:alnum:]+/]+={0,2}"),
];

const PCI: Group = &[
    text("host").like(r"([0-9a-f]{4,}:)?[0-9a-f]{2}:[0-9a-f]{2}(\.[0-9a-f])?(;([0-9a-f]{4,}:)?[0-9a-f]{2}:[0-9a-f]{2}(\.[0-9a-f])?)*").default_key(),
    text("mapping").is(formats::config_id),
    flag("pcie rombar x-vga legacy-igd"),
    text("romfile").like("[^,;]+"),
    text("mdev").like("[^/.:]+"),
    text("device-id vendor-id sub-device-id sub-vendor-id").like("0x[[:xdigit:]]{4}"),
    text("driver").one_of("vfio keep").in_9(),
];

const USB: Group = &[
    text("host")
        .like(r"((0x)?[[:xdigit:]]{4}:(0x)?[[:xdigit:]]{4}|\d+-\d+(\.\d+)*|(?i:spice))")
        .default_key(),
    text("mapping").is(formats::config_id),
    flag("usb3"),
];

pub const MACHINE: Table = &[&[
    text("type").like(r"(pc|q35|pc(-i440fx|-q35)?-\d+(\.\d+)+(\+pve\d+)?(\.pxe)?|virt(-\d+(\.\d+)+)?(\+pve\d+)?)").longest(40).default_key(),
    text("viommu").one_of("intel virtio"),
    number("aw-bits").between(32, 64).in_9(),
    flag("enable-s3 enable-s4"),
]];

const BOOT: Group = &[
    text("legacy").like("[acdn]{1,4}").default_key(),
    text("order").list_of(formats::boot_device),
];
const MEMORY: Group = &[integer("current").at_least(16).default_key().required()];
const NUMA: Group = &[
    text("cpus").like(RANGES).required(),
    text("hostnodes").like(RANGES),
    number("memory"),
    text("policy").one_of("preferred bind interleave"),
];
const SEV: Group = &[
    text("type")
        .one_of("std es snp")
        .longest(3)
        .default_key()
        .required(),
    flag("no-debug no-key-sharing allow-smt kernel-hashes"),
];
const TDX: Group = &[
    text("type").one_of("tdx").default_key().required(),
    flag("attestation").required(),
    integer("vsock-cid").at_least(2),
    integer("vsock-port").at_least(0),
];
const AUDIO: Group = &[
    text("device")
        .one_of("ich9-intel-hda intel-hda AC97")
        .required(),
    text("driver").one_of("spice none"),
];
const SHARED_MEMORY: Group = &[
    integer("size").at_least(1).required(),
    text("name").like("[[:alnum:]-]+"),
];
const RNG: Group = &[
    text("source")
        .one_of("/dev/urandom /dev/random /dev/hwrng")
        .default_key()
        .required(),
    integer("max_bytes period"),
];
const SPICE: Group = &[
    flag("foldersharing"),
    text("videostreaming").one_of("off all filter"),
];
const VGA: Group = &[
    text("type")
        .one_of("cirrus qxl qxl2 qxl3 qxl4 none serial[4] std virtio virtio-gl vmware")
        .default_key(),
    integer("memory").between(4, 512),
    text("clipboard").one_of("vnc"),
];
const SHARED_FOLDER: Group = &[
    text("dirid")
        .is(formats::config_id)
        .default_key()
        .required(),
    text("cache").one_of("auto always metadata never"),
    flag("direct-io expose-acl expose-xattr"),
];
const WATCHDOG: Group = &[
    text("model").one_of("i6300esb ib700").default_key(),
    text("action").one_of("reset shutdown poweroff pause debug none"),
];
const SNIPPETS: Group = &[text("meta network user vendor").is(formats::volume_id)];

pub const OPTIONS: Group = &[
    text("name").is(formats::dns_name),
    text("description").longest(8192),
    text("tags").list_of(formats::tag),
    flag("acpi autostart ciupgrade freeze keephugepages kvm localtime numa onboot"),
    flag("protection reboot tablet tdf template"),
    flag("allow-ksm").in_9(),
    integer("cores sockets smp vcpus").at_least(1),
    integer("balloon migrate_speed").at_least(0),
    integer("cpuunits").between(1, 262_144),
    integer("shares").between(0, 50_000),
    number("cpulimit").between(0, 128),
    number("migrate_downtime").at_least(0),
    text("memory").fields(&[MEMORY]),
    text("cpu").checked_fields(&[CPU], cpu::check),
    text("agent").fields(&[AGENT]),
    text("machine").fields(MACHINE),
    text("smbios1").fields(&[SMBIOS]).longest(512),
    text("boot").fields(&[BOOT]),
    text("bootdisk").is(formats::boot_disk).like(r"(ide|sata|scsi|virtio)\d+"),
    text("startup").is(formats::startup),
    text("hotplug").is(formats::hotplug),
    text("arch").one_of("x86_64 aarch64"),
    text("bios").one_of("seabios ovmf"),
    text("hugepages").one_of("any 2 1024"),
    text("lock").one_of("backup clone create migrate rollback snapshot snapshot-delete suspending suspended"),
    text("ostype").one_of("other wxp w2k w2k3 w2k8 wvista win7 win8 win10 win11 l24 l26 solaris"),
    text("scsihw").one_of("lsi lsi53c810 virtio-scsi-pci virtio-scsi-single megasas pvscsi"),
    text("citype").one_of("configdrive2 nocloud opennebula"),
    text("nameserver").list_of(formats::address),
    text("sshkeys").is(formats::url_encoded),
    text("cicustom").fields(&[SNIPPETS]),
    text("args cipassword ciuser searchdomain"),
    text("net[32]").fields(&[NIC]),
    text("ipconfig[32]").fields(&[IP_CONFIG]),
    text("scsi[31]").fields(&[VOLUME, IMPORT, DRIVE, EMULATED, PARAVIRTUAL, SCSI]),
    text("ide[4]").fields(&[VOLUME, IMPORT, DRIVE, EMULATED, IDE]),
    text("cdrom").fields(&[VOLUME, DRIVE, EMULATED, IDE]),
    text("sata[6]").fields(&[VOLUME, IMPORT, DRIVE, EMULATED]),
    text("virtio[16]").fields(&[VOLUME, IMPORT, DRIVE, PARAVIRTUAL]),
    text("efidisk0").fields(&[VOLUME, IMPORT, EFI]),
    text("tpmstate0").fields(&[VOLUME, IMPORT, TPM]),
    text("unused[256]").fields(&[UNUSED]),
    text("hostpci[16]").fields(&[PCI]),
    text("usb[14]").fields(&[USB]),
    text("serial[4]").like("(/dev/.+|socket)"),
    text("parallel[3]").like(r"/dev/parport\d+|/dev/usb/lp\d+"),
    text("numa[8]").fields(&[NUMA]),
    text("virtiofs[10]").fields(&[SHARED_FOLDER]),
    text("affinity").is(formats::cpu_set),
    text("amd-sev").fields(&[SEV]),
    text("intel-tdx").fields(&[TDX]).in_9(),
    text("audio0").fields(&[AUDIO]),
    text("ivshmem").fields(&[SHARED_MEMORY]),
    text("rng0").fields(&[RNG]),
    text("spice_enhancements").fields(&[SPICE]),
    text("vga").fields(&[VGA]),
    text("watchdog").fields(&[WATCHDOG]),
    text("hookscript").is(formats::volume_id),
    text("keyboard").one_of("de de-ch da en-gb en-us es fi fr fr-be fr-ca fr-ch hu is it ja lt mk nl no pl pt pt-br sv sl tr"),
    text("startdate").like(r"(now|\d{4}(-\d\d?){2}(T\d\d?(:\d\d?){2})?)"),
    text("vmgenid").like("([[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}|[01])"),
    text("vmstatestorage").is(formats::storage_id),
];

pub fn is_option(key: &str) -> bool {
    find(&[OPTIONS], key, Pve::V9).is_some()
}

/// These read back as JSON numbers, and all others as strings.
pub fn is_numeric_option(key: &str) -> bool {
    find(&[OPTIONS], key, Pve::V9)
        .is_some_and(|option| matches!(option.kind, Kind::Boolean | Kind::Integer))
}
