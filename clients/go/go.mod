module inferlane

go 1.19
