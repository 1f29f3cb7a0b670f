module calc

go 1.21

require example.org/answer v1.0.0
