use IO::Socket::INET;
my $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ARGV[0]", Listen => 8, ReuseAddr => 1) or die $!;
exit if fork;
while (my $client = $server->accept) { print $client "served\n" }
