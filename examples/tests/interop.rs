//! Runs `interop`.

mod programs;

#[test]
fn it_selects_and_looks_up_with_no_copy() {
    if !programs::can_open(hotrow::BackendKind::Wgpu, "interop") {
        return;
    }
    let printed = programs::outcome(&mut programs::command(env!("CARGO_BIN_EXE_interop"), ".".as_ref(), "")).unwrap();
    let expected = [
        "users      [30.0, 31.0, 10.0, 11.0, 30.0, 31.0] of shape [3, 2]",
        "prices     [2.5, 0.5, 2.5] of shape [3]",
        "bags       [6.0, 8.0, 5.0, 6.0] of shape [2, 2]",
        "copied     0 bytes between hotrow and the host",
    ];
    assert_eq!(printed.lines().skip(1).collect::<Vec<_>>(), expected);
}
