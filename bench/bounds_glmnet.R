# Time one bounded fit: Rscript bounds_glmnet.R DIRECTORY C L1_RATIO TOLERANCE
# bounds.py describes the files in DIRECTORY.
suppressMessages(library(glmnet))
arguments <- commandArgs(TRUE)
setwd(arguments[1])
values <- as.numeric(arguments[2:4])
read_doubles <- function(name) readBin(name, "double", file.size(name) / 8)
y <- factor(read_doubles("y"))
lower <- read_doubles("lower")
upper <- read_doubles("upper")
X <- if (file.exists("X")) matrix(read_doubles("X"), length(y)) else as(Matrix::readMM("X.mtx"), "CsparseMatrix")
is_binary <- nlevels(y) == 2
timings <- c()
while (sum(timings) < 0.3) {
  start <- Sys.time()
  fit <- suppressWarnings(glmnet(
    X, y, if (is_binary) "binomial" else "multinomial", alpha = values[2],
    lambda = 1 / (values[1] * length(y)), standardize = FALSE, lower.limits = lower,
    upper.limits = upper, control = list(thresh = values[3])
  ))
  timings <- c(timings, as.numeric(Sys.time() - start, units = "secs"))
}
betas <- if (is_binary) list(fit$beta) else fit$beta
rows <- sapply(seq_along(betas), function(k) c(as.vector(betas[[k]]), fit$a0[k]))
writeBin(c(min(timings), rows), "out")
