// Package rpc is agent-runner's API: the request, the result, the errors, and a
// client for them.
//
// The way in is [NewClient], then [Client.Run]:
//
//	client := rpc.NewClient(rpc.DefaultSocket)
//	result, err := client.Run(ctx, &rpc.RunJobRequest{
//		Workspace: rpc.Workspace{Path: "/home/me/project"},
//		Command:   rpc.Command{Argv: []string{"pytest", "-q"}},
//	})
//
// A denial, a timeout or a failed command is a result. An error means that there
// is no job; if the runner said why, it is an [*Error].
//
// To run jobs without a daemon, get the Client from package daemon.
package rpc
