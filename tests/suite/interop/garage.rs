//! A real S3 server, behind TLS under a private CA.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};

use super::private_tls::PrivateTls;
use super::server::{Server, free_address};
use crate::process::{CLUSTER, Site, eventually};
use crate::support::programs::Run;

const KEY_ID: &str = "GK0123456789abcdef01234567";
pub const KEY: &str = "5ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2e75ec2";

/// Starts it, and points the site's snapshots at it.
pub fn start(site: &Site) -> Server {
    let (api, rpc, home) = (free_address(), free_address(), site.home().display());
    site.write(
        "../garage.toml",
        &format!(
            "metadata_dir = '{home}/garage/meta'
        data_dir = '{home}/garage/data'
        db_engine = 'sqlite'
        replication_factor = 1
        rpc_bind_addr = '{rpc}'
        rpc_public_addr = '{rpc}'
        rpc_secret = '{KEY}'
        [s3_api]
        s3_region = 'garage'
        api_bind_addr = '{api}'"
        ),
    );
    let garage = |line: &str| site.real(&format!("garage --config garage.toml {line}"));
    let server = Server::start(&mut garage("server"), api, &site.home().join("garage.log"));
    eventually("its commands", || garage("status").run().code == Some(0));
    let node = garage("node id --quiet").succeed();
    for line in [
        &format!("layout assign --zone one --capacity 1G {}", &node[..16]),
        "layout apply --version 1",
        "bucket create backups",
        &format!("key import --yes {KEY_ID} {KEY}"),
        &format!("bucket allow --read --write backups --key {KEY_ID}"),
    ] {
        garage(line).succeed();
    }

    let tls = PrivateTls::new(&["127.0.0.1"]);
    site.write("s3-ca.pem", &tls.ca);
    let front = site.runtime.block_on(terminate_tls(tls, api));
    site.set_secret("s3.id", KEY_ID);
    site.set_secret("s3.key", KEY);
    let policy = format!(
        "policy:
  snapshots:
    keep: 2
    s3: {{endpoint: 'https://{front}', bucket: backups, region: garage, ca: s3-ca.pem, accessKey: {{secret: s3.id}}, secretKey: {{secret: s3.key}}}}
"
    );
    site.change(CLUSTER, "policy:\n", &policy);
    site.commit();
    server
}

async fn terminate_tls(tls: PrivateTls, behind: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = tls.acceptor.accept(socket);
            tokio::spawn(async move {
                let (mut client, mut server) =
                    (handshake.await?, TcpStream::connect(behind).await?);
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    address
}
