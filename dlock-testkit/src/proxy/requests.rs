//! The way from the client to the server.

use std::{
    io::{self, BufWriter, Write},
    net::TcpStream,
    sync::mpsc::Sender,
    thread,
};

use parking_lot::Mutex;

use super::{
    Fault, Request,
    link::{Framer, Link, Piece},
    replies::{Expected, Fate},
    state::State,
};

/// Forwards requests until the client hangs up, and tells the way back what to expect.
pub(super) fn forward(
    link: &Link,
    server: &TcpStream,
    state: &Mutex<State>,
    expect: Sender<Expected>,
) -> io::Result<()> {
    let mut framer = Framer::new(link, &link.client);
    let mut server = BufWriter::with_capacity(64 * 1024, server);
    let mut login = Vec::new();
    while framer.fill() {
        while let Some(piece) = framer.next_piece() {
            if !state.lock().carries(link) {
                continue;
            }
            let request = match piece {
                Piece::Frame(frame) => Request::new(frame),
                Piece::Opaque(bytes) => {
                    server.write_all(bytes)?;
                    continue;
                }
            };
            let fault = state.lock().judge(&request, &login);
            if let Some(refusal) = { state.lock().disguise.refusal(&request) } {
                // The server answers something harmless, which keeps the replies in order.
                let stand_in = Request::new(b"*1\r\n$4\r\nPING\r\n");
                let _ = expect.send(Expected::new(&stand_in, Fate::Replace(refusal)));
                server.write_all(&stand_in.frame)?;
                continue;
            }
            let fates: &[Fate] = match fault {
                None if state.lock().disguise.censors(&request) => &[Fate::Censor],
                None | Some(Fault::Observe) => &[Fate::Pass],
                Some(Fault::DropRequest(then)) => {
                    server.flush()?;
                    link.end(then, state);
                    &[]
                }
                Some(Fault::DelayRequest(delay)) => {
                    server.flush()?;
                    thread::sleep(delay);
                    &[Fate::Pass]
                }
                Some(Fault::DropReply(then)) => &[Fate::Lose(then)],
                Some(Fault::DelayReply(delay)) => &[Fate::Delay(delay)],
                Some(Fault::Repeat) => &[Fate::Pass, Fate::Swallow],
                Some(Fault::Resend) => &[Fate::Swallow, Fate::Pass],
            };
            if request.starts_a_stream() {
                link.make_opaque();
            }
            for &fate in fates {
                // This fails only when the server has hung up.
                let _ = expect.send(Expected::new(&request, fate));
                server.write_all(&request.frame)?;
            }
            if request.is_login() {
                login.push(request);
            }
        }
        server.flush()?;
    }
    Ok(())
}
