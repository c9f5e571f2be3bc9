// SPDX-License-Identifier: MPL-2.0
//! As much of HTTP as a scrape needs: one GET on each connection.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::gather;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PLAIN: &str = "text/plain; charset=utf-8";
const MAX_CONNECTIONS: usize = 32;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// How long a client has to send its request, and to take a part of the answer.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers until no connection can be accepted. Each scrape connects to the instance anew, so it outlasts a restart.
pub fn serve(listener: &TcpListener) -> io::Error {
    static OPEN: AtomicUsize = AtomicUsize::new(0);
    loop {
        match listener.accept() {
            Ok((client, _)) if OPEN.load(Ordering::Relaxed) < MAX_CONNECTIONS => {
                OPEN.fetch_add(1, Ordering::Relaxed);
                thread::spawn(move || {
                    let _ = answer(client);
                    OPEN.fetch_sub(1, Ordering::Relaxed);
                });
            }
            Err(error) if error.kind() != io::ErrorKind::ConnectionAborted => return error,
            _ => {}
        }
    }
}

fn answer(mut client: TcpStream) -> io::Result<()> {
    let head = read_head(&mut client)?;
    let mut words = head.split_ascii_whitespace();
    let (method, path) = (words.next(), words.next().and_then(|target| target.split('?').next()));
    let (status, kind, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match gather::page() {
            Ok(page) => ("200 OK", OPEN_METRICS, page),
            Err(error) => ("503 Service Unavailable", PLAIN, format!("{error:#}\n")),
        },
        (Some("GET" | "HEAD"), _) => ("404 Not Found", PLAIN, "the metrics are at /metrics\n".into()),
        _ => ("405 Method Not Allowed", PLAIN, "use GET\n".into()),
    };
    let (length, body) = (body.len(), if method == Some("HEAD") { "" } else { &body });
    let fields = format!("Content-Type: {kind}\r\nContent-Length: {length}\r\nAllow: GET, HEAD\r\nConnection: close");
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    client.write_all(format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n{body}").as_bytes())
}

/// Reads up to the empty line that ends the head of a request.
fn read_head(client: &mut TcpStream) -> io::Result<String> {
    let (deadline, mut head, mut buffer) = (Instant::now() + CLIENT_TIMEOUT, String::new(), [0; 4096]);
    while !head.contains("\n\r\n") && !head.contains("\n\n") {
        // A timeout of zero is an error.
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let count = client.read(&mut buffer)?;
        if count == 0 || head.len() > MAX_HEAD_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        head += &String::from_utf8_lossy(&buffer[..count]);
    }
    Ok(head)
}
