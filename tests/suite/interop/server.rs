//! A real program that serves on loopback for as long as a test runs.

use std::fs::File;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::process::eventually;

pub struct Server {
    child: Child,
    log: PathBuf,
}

pub fn free_address() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap()
}

impl Server {
    pub fn start(command: &mut Command, address: SocketAddr, log: &Path) -> Self {
        let file = File::create(log).unwrap();
        let child = command.stdout(file.try_clone().unwrap()).stderr(file);
        let mut server = Self {
            child: child.spawn().unwrap(),
            log: log.to_owned(),
        };
        eventually("the server", || {
            assert_eq!(server.child.try_wait().unwrap(), None);
            TcpStream::connect(address).is_ok()
        });
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            println!("{}", std::fs::read_to_string(&self.log).unwrap_or_default());
        }
    }
}
