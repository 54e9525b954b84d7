//! Compiles `proto/` into message types, without protoc.

const FILES: [&str; 5] = [
    "config.proto",
    "cosi.proto",
    "etcd.proto",
    "lifecycle.proto",
    "machine.proto",
];

/// These can hold a machine config, a kubeconfig or a snapshot, so they get no `Debug` that would
/// print it.
const SECRET: [&str; 5] = [
    ".common.Data",
    ".cosi.resource.Spec",
    ".machine.ApplyConfiguration",
    ".machine.ApplyConfigurationRequest",
    ".resource.config.MachineConfigSpec",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let mut config = tonic_prost_build::Config::new();
    config
        .btree_map(["."])
        .skip_debug(SECRET)
        .disable_comments(["."]);
    Ok(config.compile_fds(protox::compile(FILES, ["../../proto"])?)?)
}
